"""Race anypca against its peers on real data, with a few components, a quarter and all."""

import argparse
import statistics
from pathlib import Path

import real_data

from anypca import bench

SIZES = ["few", "quarter", "all"]


def summary(report: bench.Report, backend: str) -> str:
    ours = [row for row in report.rows if row.backend == backend and row.method == "auto"]
    ratios = {row: ratio for row in ours if (ratio := report.speed_up(row))}
    if not ratios:
        return f"{backend}: no row has an accurate peer"
    worst = min(ratios, key=ratios.get)
    text = (
        f"{backend}: {statistics.geometric_mean(ratios.values()):.2f}× over {len(ratios)} of "
        f"{len(ours)} rows; worst {ratios[worst]:.2f}× ({worst.workload}, k={worst.k}); "
        f"{sum(not row.is_accurate for row in ours)} inaccurate"
    )
    defaults = {r.job: r for r in report.rows if r.method == "sklearn default" and r.seconds}
    pairs = [(row, defaults[row.job]) for row in ours if row.seconds and row.job in defaults]
    if pairs:
        mean = statistics.geometric_mean(default.seconds / row.seconds for row, default in pairs)
        misses = sum(not default.is_accurate for _, default in pairs)
        text += f"; {mean:.2f}× scikit-learn's default, which is inaccurate on {misses} rows"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", nargs="+", choices=real_data.MAKERS, default=list(real_data.MAKERS))
    add("--size", nargs="+", choices=SIZES, default=SIZES, help="how many components")
    add("--backend", nargs="+", default=["numpy", "torch", "jax"])
    add("--seconds", type=float, default=0.1, help="how long to repeat each measurement")
    add("--markdown", type=Path, help="write the table to this file")
    add("--json", type=Path, help="write all figures to this file")
    args = parser.parse_args()
    workloads = [real_data.workloads(name)[size] for name in args.data for size in args.size]
    report = bench.run(workloads, backends=args.backend, peers=True, seconds=args.seconds)
    text = "\n".join([str(report), "", *(summary(report, name) for name in args.backend)])
    print(text)
    if args.markdown:
        args.markdown.write_text(f"{text}\n", encoding="utf-8")
    if args.json:
        report.write_json(args.json)


if __name__ == "__main__":
    main()
