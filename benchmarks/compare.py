"""Usage: python -m benchmarks.compare MODEL FOLDER [--vllm-python PATH] [--workloads NAME...] [--repeats N]

Runs the workloads on moeray and then on vLLM, on the same GPU. Prints a table, and plots throughput against latency.
Each engine's figures are kept in FOLDER, and an engine whose figures are there already is not run again.
"""

import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.workloads import CURVE, NAMES, command_line

Speeds = dict[str, float]  # tokens a second, by workload


def measure(command: list[str], kept: Path) -> Speeds:
    if not kept.exists():
        lines = []
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as engine:
            for line in engine.stdout or ():
                print(line, end="", file=sys.stderr)
                if line.startswith('{"'):  # vLLM logs to standard output too
                    lines.append(line)
        if engine.returncode:
            sys.exit(f"{' '.join(command)} failed with status {engine.returncode}")
        kept.write_text("".join(lines))
    figures = map(json.loads, kept.read_text().splitlines())
    return {line["workload"]: line["tokens/s"] for line in figures if "workload" in line}


def table(ours: Speeds, theirs: Speeds) -> str:
    rows = [
        f"| `{name}` | {speed:,.0f} | {theirs[name]:,.0f} | {speed / theirs[name]:.2f} |"
        for name, speed in ours.items()
        if name in theirs
    ]
    return "\n".join(["| Workload | moeray | vLLM | Ratio |", "|---|--:|--:|--:|", *rows])


def plot(engines: dict[str, Speeds], title: str) -> Figure:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for (engine, speeds), offset in zip(engines.items(), [(-10, 7), (10, -10)], strict=True):
        by_requests = {requests: speeds[name] for name, (requests, _) in CURVE.items() if name in speeds}
        latencies = [1000 * requests / speed for requests, speed in by_requests.items()]
        [line] = axes.plot(latencies, list(by_requests.values()), marker="o", label=engine)
        for latency, (requests, speed) in zip(latencies, by_requests.items(), strict=True):
            axes.annotate(
                str(requests), (latency, speed), offset, textcoords="offset points", ha="center", color=line.get_color()
            )
    axes.set(title=title, xlabel="milliseconds between a request's tokens", ylabel="tokens a second, in all")
    axes.set(xlim=(0, 1.03 * axes.get_xlim()[1]), ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.grid(alpha=0.3)
    axes.legend(title="Numbers are requests at once", loc="lower right")
    return figure


def main() -> None:
    parser = command_line(__doc__, NAMES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vllm-python", default=sys.executable, help="the Python that has vLLM")
    given = parser.parse_args()
    flags = [given.model, f"--repeats={given.repeats}", f"--max-num-seqs={given.max_num_seqs}"]
    flags += ["--workloads", *given.workloads]
    name = Path(given.model).name
    given.folder.mkdir(parents=True, exist_ok=True)
    ours = measure([sys.executable, "-m", "benchmarks.throughput", *flags], given.folder / f"{name}.moeray.jsonl")
    theirs = measure(
        [given.vllm_python, "-m", "benchmarks.vllm_throughput", *flags], given.folder / f"{name}.vllm.jsonl"
    )
    print(table(ours, theirs))
    title = f"{name} on one GPU, after prompts of 1,024 tokens"
    plot({"moeray": ours, "vLLM": theirs}, title).savefig(given.folder / f"{name}.png", dpi=130)


if __name__ == "__main__":
    main()
