"""A wheel together with the files that travel beside it."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from kbuild.errors import FailedError, KbuildError, UsageError
from kbuild.formats import documents
from kbuild.formats.provenance import PREDICATE_TYPE, TEST_RESULT_TYPE, envelope_describes, statement
from kbuild.model.events import Listener, Notice, ignore
from kbuild.model.manifest import MANIFEST_SUFFIX, MANIFEST_VERSION, Artifact, Manifest
from kbuild.model.receipt import RECEIPT_SUFFIX, RECEIPT_VERSION, FailedRun, Receipt
from kbuild.model.store import ATTESTATION_SUFFIX, ENVELOPE_SUFFIX
from kbuild.system.files import locked, sha256_file, write_atomic
from kbuild.wheel.opening import NO_WHEEL_FIX, beside

if TYPE_CHECKING:
    from kbuild.formats.signing import SigningKey

TRAVEL = "copy the wheel together with the files beside it in dist/"


class Bundle(Struct, frozen=True):
    path: Path
    manifest: Manifest

    @staticmethod
    def open(path: Path, notify: Listener) -> "Bundle":
        manifest = path.with_name(path.name + MANIFEST_SUFFIX)
        if not path.is_file():
            raise UsageError(f"no wheel at {path}", fix=NO_WHEEL_FIX)
        if not manifest.is_file():
            raise UsageError(f"there is no {manifest.name}", where=path.parent, fix=TRAVEL)
        return Bundle(path, documents.read(manifest, Manifest, MANIFEST_VERSION, notify))

    def file(self, artifact: Artifact) -> Path:
        """Return the path of a file that the manifest lists, such as the archive of tests."""
        path = self.path.with_name(artifact.file)
        if not path.is_file():
            raise UsageError(f"there is no {artifact.file}", where=path.parent, fix=TRAVEL)
        return path

    def copy(self, artifact: Artifact, folder: Path) -> Path:
        """Copy a file and then hash the copy, so that the bytes that get used are the bytes that were checked."""
        source = self.path if artifact == self.manifest.wheel else self.file(artifact)
        copy = Path(shutil.copyfile(source, folder / artifact.file))
        if sha256_file(copy) != artifact.sha256 or source.name != artifact.file:
            message = f"{source.name} is not the file that the manifest describes"
            raise FailedError(message, fix=f"{TRAVEL}, all from one build")
        return copy

    def receipts(self, notify: Listener) -> Iterator[tuple[Path, bytes, Receipt]]:
        for path in beside(self.path, RECEIPT_SUFFIX):
            data = documents.read_bytes(path)
            yield path, data, documents.decode(data, Receipt, RECEIPT_VERSION, path, notify)

    def add_receipt(self, receipt: Receipt) -> Path:
        """Write a receipt under its usual name. It replaces only the receipts of runs in the same conditions."""
        path = self.path.with_name(receipt.file_name)
        data = documents.encode(receipt)
        with locked(path.parent):
            replaced = []
            for earlier_path, earlier_data, earlier in self._readable_receipts():
                if _replaces(receipt, earlier):
                    replaced.append(earlier_path)
                elif earlier_path == path and earlier.wheel == receipt.wheel:
                    write_atomic(path.with_name(earlier.lasting_name(earlier_data)), earlier_data)
            # Another machine's pass may be copied over the usual name, and a failure must outlive that.
            if receipt.verdict != "pass":
                write_atomic(path.with_name(receipt.lasting_name(data)), data)
            write_atomic(path, data)
            for old in set(replaced) - {path, path.with_name(receipt.lasting_name(data))}:
                old.unlink()
        return path

    def _readable_receipts(self) -> Iterator[tuple[Path, bytes, Receipt]]:
        for path in beside(self.path, RECEIPT_SUFFIX):
            with contextlib.suppress(KbuildError):  # A damaged receipt must not cost the result of a long run.
                data = documents.read_bytes(path)
                yield path, data, documents.decode(data, Receipt, RECEIPT_VERSION, path, ignore)

    def signatures(self, notify: Listener) -> dict[str, bytes]:
        """Return the attestations of this wheel by file name. It takes a trusted key to tell who made them."""
        wheel = self.manifest.wheel
        found = {}
        for suffix, kind in ((ATTESTATION_SUFFIX, PREDICATE_TYPE), (ENVELOPE_SUFFIX, TEST_RESULT_TYPE)):
            for path in beside(self.path, suffix):
                data = documents.read_bytes(path)
                plain_name = re.fullmatch(r"[\w.]+", path.name.removeprefix(self.path.name), re.ASCII)
                if plain_name and envelope_describes(data, wheel.file, wheel.sha256, kind):
                    found[path.name] = data
                else:
                    notify(Notice(f"{path.name} is not an attestation of these bytes, so it is left out", warning=True))
        return found

    def signed_provenance(self, key: "SigningKey") -> dict[str, bytes]:
        return {f"{self.path.name}.{key.public.id}{ATTESTATION_SUFFIX}": key.sign(statement(self.manifest))}

    def add_files(self, files: dict[str, bytes]) -> list[str]:
        """Write files beside the wheel, and return their paths."""
        folder = self.path.absolute().parent
        for name, data in files.items():
            write_atomic(folder / name, data)
        return [str(folder / name) for name in files]


def _replaces(new: Receipt, old: Receipt) -> bool:
    if old.wheel != new.wheel:
        return False
    if old.verdict == "pass":
        return old.conditions == new.conditions
    return FailedRun.of(old).is_repeated_by(new)
