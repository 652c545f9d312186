"""MkDocs hooks for the pages that do not lie in docs/: the README, the notebooks and the help."""

import re
import subprocess
import sys
from pathlib import Path

from mkdocs.structure.files import File
from nbconvert import HTMLExporter

ROOT = Path(__file__).parents[1]
HELP = "<!-- the help of each command -->"
# nbconvert's template would fetch these from the web.
OFFLINE = dict.fromkeys(
    ("require_js_url", "mathjax_url", "mermaid_js_url"), "data:text/javascript,"
)


def on_files(files, config):
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    files.append(File.generated(config, "LICENSE", abs_src_path=str(ROOT / "LICENSE")))
    exporter = HTMLExporter(**OFFLINE)
    for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
        page = exporter.from_filename(str(notebook))[0]
        files.append(File.generated(config, f"notebooks/{notebook.stem}.html", content=page))
    return files


def on_page_markdown(markdown, page, **_):
    if HELP in markdown:
        commands = re.findall(r"(?m)^\| `(\w+)", markdown)
        markdown = markdown.replace(HELP, "\n\n".join(map(_help, commands)))
    up = "../" * page.file.src_uri.count("/")
    return re.sub(r"\]\([./]*notebooks/(\w+)\.ipynb\)", rf"]({up}notebooks/\1.html)", markdown)


def _help(command):
    if command == "serve":
        # Its own help would go on to start vLLM, for the flags of that.
        from lensvllm.server.settings import flag_parser

        text = flag_parser().format_help()
    else:
        program = Path(sys.executable).with_name("lensvllm")
        text = subprocess.check_output([program, command, "--help"], text=True)
    return f"## {command}\n\n```text\n{text}```"
