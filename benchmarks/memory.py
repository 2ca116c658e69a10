"""Whether memory stays flat over a long run whose batches vary in shape."""

import argparse

from arms import MODEL, Arm

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    run = Arm(
        "vouchrl", prompt_tokens=64, reply_tokens=3, ragged=True, steps=options.steps, model=options.model
    ).measure()
    quarter = options.steps // 4
    peaks = [max(run["resident_mib"][start : start + quarter]) for start in range(0, 4 * quarter, quarter)]
    print("resident MiB, the most in each quarter of the run:", ", ".join(f"{peak:,.0f}" for peak in peaks))
    print(f"last quarter over first: {peaks[-1] / peaks[0]:.3f}x")
