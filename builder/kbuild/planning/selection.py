"""Reads the options that select cells."""

from kbuild.host.gpus import with_local_gpus
from kbuild.model.cells import Selection, profile_named
from kbuild.model.forms import Words, split


def select_cells(
    sm: Words = (),
    cuda: Words = (),
    torch: Words = (),
    python: Words = (),
    cpu: Words = (),
    ids: Words = (),
    profile: str = "release",
) -> Selection:
    families = with_local_gpus(split(sm))
    return Selection(
        sm=families,
        cuda=split(cuda),
        torch=split(torch),
        python=split(python),
        cpu=split(cpu),
        ids=split(ids),
        profile=profile_named(profile),
    )
