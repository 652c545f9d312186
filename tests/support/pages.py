"""The Python blocks of the README and the manual."""

import re

from tests.support.cache import ROOT


def python_blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / page).read_text())
