"""Signs the claim that a wheel passed its tests."""

from typing import TYPE_CHECKING

from kbuild.bundles.evidence import tested_architecture
from kbuild.formats import documents
from kbuild.formats.provenance import passed_statement
from kbuild.model.events import ignore
from kbuild.model.manifest import Artifact
from kbuild.model.receipt import RECEIPT_VERSION, GpuCode, Receipt
from kbuild.model.store import ENVELOPE_SUFFIX
from kbuild.system.files import sha256_bytes

if TYPE_CHECKING:
    from kbuild.formats.signing import SigningKey


def signed_receipts(receipts: dict[str, bytes], code: GpuCode, key: "SigningKey") -> dict[str, bytes]:
    """Return one signed test result for each of the receipts that count, by file name."""
    signed = {}
    for name, data in receipts.items():
        receipt = documents.decode(data, Receipt, RECEIPT_VERSION, name, ignore)
        if arch := tested_architecture(receipt, code):
            stored_as = Artifact(file=name, sha256=sha256_bytes(data), size=len(data))
            signed[f"{name}.{key.public.id}{ENVELOPE_SUFFIX}"] = key.sign(passed_statement(receipt, stored_as, arch))
    return signed
