"""A real browser, and what it can tell of the figures on a page."""

import shutil
from contextlib import contextmanager

FAULTS = """() => [...document.querySelectorAll('.js-plotly-plot')].map(plot => {
  const frame = plot.querySelector('.main-svg').getBoundingClientRect(), faults = [];
  const holder = plot.closest('figure, .jp-OutputArea-output').getBoundingClientRect();
  if (frame.right > Math.min(holder.right, innerWidth) + 1) faults.push('wider than its place');
  const texts = [...plot.querySelectorAll('svg text')]
    .filter(text => text.textContent.trim() && getComputedStyle(text).opacity !== '0')
    .map(text => [text.textContent, text.getBoundingClientRect(), text.getAttribute('transform')])
    .filter(([, box]) => box.width);
  texts.forEach(([name, a, turned], i) => {
    const out = [frame.left - a.left, a.right - frame.right,
                 frame.top - a.top, a.bottom - frame.bottom];
    if (Math.max(...out) > 1) faults.push(`cut off: ${name}`);
    if (/rotate\\(-?(30|45)/.test(turned)) return;  // the boxes of slanted texts always overlap
    for (const [other, b] of texts.slice(i + 1))
      if (Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2 &&
          Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2)
        faults.push(`${name} overlaps ${other}`);
  });
  return faults;
})"""
"""For each figure, the texts that are cut off or that overlap, as the browser has drawn them."""


@contextmanager
def page_of(width, height=900, **options):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": width, "height": height}, **options)
