"""Time and peak memory for 500 and 5,000 held-out examples: `python -m benchmarks.held_out`.

It needs Linux, and a process of its own.
"""

import random
import time
from pathlib import Path

import noir_lens as nl


def main():
    model, reviews = nl.load_model("pythia-70m", device="cpu"), nl.load_task("sentiment")
    found = nl.discover(model, reviews.split(20)[0], method="relay")
    rng, words = random.Random(0), " ".join(reviews.texts).split()
    texts = [" ".join(rng.choices(words, k=rng.randint(3, 10))) for _ in range(5000)]
    many = reviews.replace(texts=texts, labels=reviews.classes * 2500)
    for n in (500, 5000):
        Path("/proc/self/clear_refs").write_text("5")  # or the peak would be that of loading
        start = time.process_time()
        nl.evaluate(model, many[:n], found)
        each = (time.process_time() - start) / n
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        print(f"| {n:,} | {each * 1e3:.1f} ms | {peak / 1e3:,.0f} MB |")


if __name__ == "__main__":
    main()
