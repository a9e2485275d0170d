import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
import tomli
from packaging.requirements import Requirement

from kbuild.cli import kbuild as commands
from support import ROOT, append, kbuild

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
WITH_KBUILD = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def parse(words, *, whole):
    """As far as click checks it. A mention in the text need not have its arguments."""
    command = commands
    while isinstance(command, click.Group) and words and words[0][0].islower():
        command, words = command.commands[words[0]], words[1:]
    if whole:
        command.make_context("kbuild", words)
    known = {"--help", *(flag for each in command.params for flag in each.opts)}
    own = words[: words.index("--")] if "--" in words else words  # What follows is for another program.
    assert [word for word in own if word.startswith("--") and word.partition("=")[0] not in known] == []


@every_page
def test_every_command_that_is_shown_exists(page):
    for block in (*blocks(page, "sh"), *blocks(page, "yaml")):
        for found in re.findall(r"(?m)(?:^|&& |; do |script: )kbuild ([^;>&|\n]*)", block.replace("\\\n", "")):
            parse(shlex.split(found, comments=True), whole=True)
    for found in re.findall(r"`kbuild ([a-z][^`|]*)`", page.read_text()):
        parse(re.sub(r"\[.*", "", found).split(), whole=False)


@every_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


def test_the_readme_says_what_each_dependency_is_for():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    declared = {Requirement(line).name for lines in (project["dependencies"], *extras) for line in lines}
    rows = re.findall(r"(?m)^\| ([a-z][^|(]*)", PAGES[0].read_text().partition("## Dependencies")[2])
    assert {name.strip() for row in rows for name in row.split(",")} == declared


def test_the_tutorial_and_the_api_example_run(tmp_path, toolchain):
    steps = [block for block in blocks(ROOT / "docs/tutorial.md", "sh") if not block.startswith("# ")]
    append(tmp_path / "git", "[user]\nname = test\nemail = test@example.invalid")
    env = os.environ | WITH_KBUILD | {"GIT_CONFIG_GLOBAL": str(tmp_path / "git")}
    output = subprocess.check_output(["bash", "-ec", "".join(steps)], cwd=tmp_path, env=env, text=True)
    assert re.search(r"(?s)native.*identical.*cached \(out\).*published my-kernels 0.1.0.*\.sm90-py3", output)
    (example,) = blocks(ROOT / "docs/api.md", "python")
    assert ".whl pass []" in subprocess.check_output(
        [sys.executable, "-c", example], cwd=tmp_path / "my-kernels", text=True
    )


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("rele", "release"), ("store pr", "promote prune"), ("build --shared-cache-", "--shared-cache-read-only"),
     ("test x --suite b", "bounded"), ("build --sm a", "all auto")],
)  # fmt: skip
def test_completion_in_bash(typed, offered):
    words = ["kbuild", *typed.split()]
    script = f"""eval "$(kbuild completion bash)"; COMP_WORDS=({" ".join(words)}) COMP_CWORD={len(words) - 1}
    _kbuild_completion kbuild; echo "${{COMPREPLY[@]}}" """
    assert subprocess.check_output(["bash", "-c", script], env=os.environ | WITH_KBUILD, text=True).strip() == offered


def test_paths_are_left_to_the_shell():
    for typed, kind in (("verify di", "file"), ("build --out di", "dir")):
        env = {"_KBUILD_COMPLETE": "bash_complete", "COMP_WORDS": f"kbuild {typed}", "COMP_CWORD": len(typed.split())}
        assert kbuild(env=env).stdout == f"{kind},di\n"
