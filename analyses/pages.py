"""How large a report is, and how long it takes to make and to draw in Chromium.

python analyses/pages.py --figure docs/figures/report.png

With `--circuit FILE`, the longer prompts' pages hold that saved trace too, and it gets a figure.
"""

import re
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from study import parser, print_table

import headscope as hs
from headscope.data.text import SAMPLE, text_windows


def main() -> None:
    options = parser(__doc__, n=3)
    options.add_argument("--model", default="gpt2")
    options.add_argument("--lengths", type=int, nargs="*", default=[256, 1024])
    options.add_argument("--circuit", type=Path)
    args = options.parse_args()
    model, rows = hs.load(args.model), []
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as scratch:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for length in [None, *args.lengths]:
            prompts = length and text_windows(SAMPLE, model.tokenizer, context=length).prompts[:1]
            start = time.perf_counter()
            file, results = Path(scratch, "page.html"), args.circuit if length else None
            report = hs.report(model, prompts or None, results=results, out=file)
            seconds, drawn = time.perf_counter() - start, []
            for _ in range(args.n):
                page = browser.new_page(viewport={"width": 1400, "height": 740})
                page.goto(file.as_uri())
                drawn.append(int(page.get_attribute("body[data-drawn]", "data-drawn") or 0))
                if args.figure and not length:
                    page.screenshot(path=args.figure)
                page.close()
            error = re.findall(r"largest error is ([^,]+),", report.html)[0]
            size, median = file.stat().st_size / 1e6, sorted(drawn)[args.n // 2] / 1000
            rows.append(
                [length or "the default", f"{size:.1f}", f"{seconds:.0f}", f"{median:.1f}", error]
            )
        if args.figure and args.circuit:
            hs.report(model, results=args.circuit, out=file)
            page = browser.new_page(viewport={"width": 1400, "height": 900})
            page.goto(file.as_uri())
            page.wait_for_selector("body[data-drawn]")
            page.screenshot(path=args.figure.with_stem(args.figure.stem + "_circuit"))
    print_table(["tokens", "MB", "seconds to make", "seconds to draw", "largest error"], rows)


if __name__ == "__main__":
    main()
