"""The shape of the project itself."""

import ast
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

from tiny import SMALL_RUN

ROOT = Path(__file__).parents[1]
PACKAGES = "fms_fsdp", "speculator"


def imports():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                parent = getattr(node, "module", alias.name)
                graph[name] |= {f"{parent}.{alias.name}"} & modules.keys() or {parent} & modules.keys()
    return graph


def test_imports_run_one_way():
    graph = imports()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)  # raises on a cycle
    below = [name for name in graph if name.startswith("fms_fsdp")]
    assert not [(name, used) for name in below for used in graph[name] if used.startswith("speculator")]


def test_training_and_export_never_import_our_decoder():
    graph, reached = imports(), {}
    for name in TopologicalSorter(graph).static_order():
        reached[name] = graph[name].union(*(reached[used] for used in graph[name]))
    users = [name for name in graph if any(used.startswith("speculator.decoding") for used in reached[name])]
    rooms = {room for name in users for room in name.split(".")[1:2]}
    assert "evaluation" in rooms and not rooms & {"training", "export", "drafters", "storage", "in_vllm"}


def test_few_files_outside_the_backends_ask_which_device_this_is():
    """Handing a device's type to torch, as autocast needs, is not asking."""
    asks = re.compile(r'is_cuda|is_cpu|torch\.cuda\b|"cuda"|device(\(\))?\.type(\]| (==|!=|in|not in) )')
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    asking = {path.relative_to(ROOT).as_posix() for path in paths if asks.search(path.read_text())}
    outside = {name for name in asking if not name.startswith("fms_fsdp/backends/")}
    assert outside < asking and len(outside) <= 5, outside
    assert not [name for name in outside if name.startswith("fms_fsdp/base/")]


def test_the_options_page_is_what_the_settings_say():
    page = subprocess.run(
        [sys.executable, ROOT / "scripts/options_page.py"], capture_output=True, text=True, check=True
    )
    assert (ROOT / "docs/options.md").read_text() == page.stdout, (
        "Run: python scripts/options_page.py > docs/options.md"
    )


def test_links_in_the_manual_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]


def test_the_wheel_runs_the_main_job_outside_the_checkout(tiny_folder, tmp_path):
    (tmp_path / "source").mkdir()
    for name in *PACKAGES, "configs", "pyproject.toml", "README.md":
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / "source" / name)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "./source"], cwd=tmp_path, check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target=site", *tmp_path.glob("*.whl")], cwd=tmp_path, check=True)
    flags = {**SMALL_RUN, "model_path": tiny_folder, "config": "fms_fsdp", "evaluate": True, "eval_prompts": 1}
    arguments = ["train", "--ckpt_save_path=run", "--eval_tokens=8", *(f"--{name}={x}" for name, x in flags.items())]
    code = f"import sys; sys.path.insert(0, 'site'); import speculator.cli as c; print(c.__file__); c.main({arguments})"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(str(tmp_path / "site")) and (tmp_path / "run/report.html").exists()
    assert "loss: ce" in (tmp_path / "run/config.yaml").read_text()
