"""Rewrites the tables of docs/performance.md, and the chart, from files of `moesaic bench --json`.

    python scripts/update_performance.py cuda with_contenders.json latest.json

Later files replace the figures of earlier ones, but keep the contenders that they did not time themselves.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from moesaic.bench import catalog, files, plot, report
from moesaic.bench.results import Result, Run

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {
    "routing": "Routing",
    "losses": "Router losses",
    "quantization": "Quantization",
    "experts": "Experts, products and RMSNorm",
    "mhc": "Hyper-connections",
    "log_probs": "Log-probabilities",
    "sampling": "Sampling and the head",
}
CHARTED = (
    "experts 1x2048 Qwen",
    "experts 128x2048 Qwen",
    "experts 8192x2048 Qwen",
    "experts 8192x2048 Qwen fwd+bwd",
    "experts 1x2048 Qwen fp8",
    "experts 8192x2048 Qwen fp8",
    "experts 8192x7168 DeepSeek",
    "experts 8192x7168 DeepSeek fp8",
    "mhc_post_pre 16x4096 norm",
    "mhc_post_pre 8192x4096 norm",
    "mhc_post_pre 8192x4096 bwd",
    "mhc_post_collapse 16x5120 norm",
    "mhc_post_collapse 8192x5120 norm",
    "log_probs 16x151936",
    "log_probs 4096x151936",
    "log_probs 4096x151936 k50 p0.9",
    "sample 64x151936 p0.95",
    "sample 1x151936 fp32 p0.95",
    "linear_log_probs 8192x151936 H2048",
    "linear_log_probs 8192x151936 H2048 fwd+bwd",
    "route 16x256 groups",
    "route 65536x256 groups",
    "route 65536x128 gpt-oss",
    "plan_dispatch 8192x256 k8",
    "combine 8192x7168 k8",
    "balance_loss 48x16384x128",
    "quantize 16x7168",
    "quantize 8192x7168",
    "swiglu_quantize 8192x2048",
)


def merge(runs: Sequence[Run]) -> tuple[Run, dict[str, Result]]:
    if len({run.hardware for run in runs}) > 1:
        raise SystemExit(f"expected runs on one kind of device, got {[run.hardware for run in runs]}")
    peers: dict[str, str | None] = {}
    results: dict[str, Result] = {}
    for run in runs:
        peers |= {name: version or peers.get(name) for name, version in run.peers.items()}
        for result in run.results:
            earlier = results.get(result.label, result)
            results[result.label] = replace(
                result,
                contenders=earlier.contenders | result.contenders,
                even_products_us=result.even_products_us or earlier.even_products_us,
            )
    return replace(runs[-1], peers=peers), results


def sections(device_type: str, run: Run, results: dict[str, Result]) -> Iterator[str]:
    yield f"{report.heading(run)}."
    by_family: dict[str, list[Result]] = {}
    for family, case in catalog.all_cases(device_type):
        if case.workload.label in results:
            by_family.setdefault(family, []).append(results[case.workload.label])
    if device_type == "cpu":
        yield report.markdown(run, [result for members in by_family.values() for result in members])
        return
    everything = [result for members in by_family.values() for result in members]
    yield f"### Where another library is faster\n\n{report.losses_markdown(everything)}"
    for family, members in by_family.items():
        yield f"### {TITLES[family]}\n\n{report.markdown(run, members)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("files", nargs="+", type=Path)
    arguments = parser.parse_args()
    run, results = merge([Run.load(path) for path in arguments.files])

    page, marker = DOCS / "performance.md", f"<!-- {arguments.device} tables -->"
    before, _, after = page.read_text().split(marker)
    tables = "\n\n".join(sections(arguments.device, run, results))
    files.write(page, f"{before}{marker}\n\n{tables}\n\n{marker}{after}".encode())
    if arguments.device == "cuda":
        charted = [results[label] for label in CHARTED if label in results]
        plot.draw_best_peers(run, charted, DOCS / "comparison.png")


if __name__ == "__main__":
    main()
