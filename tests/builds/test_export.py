import json
import subprocess
import sysconfig

from support import append, build, kbuild, make_wheel, read_zip, replace, write_zip

VARIANT = "torch-stable-abi210-cu130-x86_64-linux"
LOAD = """
import pathlib, sys, kernels, torch
kernel = kernels.get_local_kernel(pathlib.Path(sys.argv[1]))
x = torch.empty(3, 5, device="meta")
print(kernel.scale_add(x, x).shape, kernel.demo(), "demo" in sys.modules)
"""


def test_the_real_kernels_library_loads_it(project, torch_python, tmp_path):
    append(project / "python/demo/parts/answer.py", "import demo.parts\nfrom demo import scale_add\nANSWER = 42")
    namesake = "def demo():\n    import demo.parts.answer\n    return demo.parts.answer.ANSWER"
    append(project / "python/demo/__init__.py", f"from demo.parts.answer import ANSWER\n{namesake}")
    cell, out = build(project), tmp_path / "the kernel"
    kbuild("export", cell["path"], "--format", "kernels", "--out", out)
    metadata = json.loads((out / "build" / VARIANT / "metadata.json").read_text())
    assert metadata["backend"] == {"type": "cuda", "archs": ["9.0a"]}

    def load():
        env = {"PYTHONPATH": sysconfig.get_path("purelib"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return subprocess.run([torch_python(), "-c", LOAD, out], env=env, capture_output=True, text=True)

    loaded = load()
    assert loaded.stdout == "torch.Size([3, 5]) 42 False\n", loaded.stderr
    replace(out / "build" / VARIANT / "demo/parts/answer.py", "42", "43")
    refused = load()
    assert refused.returncode
    assert "answer.py" in refused.stderr


def test_wheels_that_would_share_a_variant_are_refused(demo, project, tmp_path):
    ampere, out = build(project, sm=80)["path"], tmp_path / "out"
    assert "--sm all" in kbuild("export", demo["path"], ampere, "--out", out, code=2).stderr
    assert not out.exists()
    for _ in range(2):
        kbuild("export", demo["path"], "--out", out)
    assert "--sm all" in kbuild("export", ampere, "--out", out, code=2).stderr
    (exported,) = kbuild("export", build(project, sm="all")["path"], "--out", out, "--json").json["variants"]
    assert exported["archs"] == ["8.0", "8.9", "9.0a", "10.0f", "12.0f"]
    assert [path.name for path in (out / "build").iterdir()] == [VARIANT]


def test_what_is_not_ours_is_neither_exported_nor_replaced(demo, tmp_path):
    out = tmp_path / "out"
    assert "kbuild init" in kbuild("export", make_wheel(tmp_path), "--out", out, code=2).stderr
    altered = write_zip(tmp_path / demo["wheel"], read_zip(demo["path"]) | {"demo/__init__.py": b""})
    assert "record-mismatch" in kbuild("export", altered, "--out", out, code=1).stderr
    append(out / "build" / VARIANT / "notes.txt", "mine")
    kbuild("export", demo["path"], "--out", out, code=2)
    assert (out / "build" / VARIANT / "notes.txt").exists()
