"""Tokens per second of vLLM or SGLang with and without pagewarp, on a checkpoint or a model shape.

Each side runs in a process of its own. Their log-probabilities must agree, over a long prompt and
over decoding steps that share prefixes, or no time is reported. The best round of a load counts.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from importlib.metadata import entry_points
from itertools import product
from pathlib import Path
from typing import Any

from engine_parts.engines import ENGINES, Engine
from engine_parts.loads import LOADS, Load, checks
from engine_parts.shapes import SHAPES
from engine_parts.side import Side

MIN_CORRELATION = 0.99


def plugins(engine: Engine) -> tuple[list[str], list[str]]:
    """For each side. The stock one does not even load pagewarp's hooks."""
    if "pagewarp" not in {entry.name for entry in entry_points(group=engine.plugin_group)}:
        raise SystemExit(
            f"pagewarp's {engine.name} plugin is not installed for {sys.executable}: install "
            f"pagewarp there with pip, since {engine.name} finds it by its entry point and not on "
            "PYTHONPATH"
        )
    if engine.plugin_variable in os.environ:
        allowed = set(os.environ[engine.plugin_variable].split(","))
    else:
        package = engine.plugin_group.split(".")[0]
        groups = (group for group in entry_points().groups if group.startswith(f"{package}."))
        allowed = {entry.name for group in groups for entry in entry_points(group=group)}
    return sorted(allowed - {"pagewarp"}), sorted(allowed | {"pagewarp"})


def agreement(stock: dict[str, list[float]], ours: dict[str, list[float]]) -> dict[str, float]:
    correlations = {}
    for phase in stock:
        try:
            correlations[phase] = statistics.correlation(stock[phase], ours[phase])
        except ValueError:  # Constant or infinite values.
            correlations[phase] = math.nan
    if not all(value >= MIN_CORRELATION for value in correlations.values()):
        raise SystemExit(f"the sides disagree, so no time counts. {describe(correlations)}")
    return correlations


def describe(correlations: dict[str, float]) -> str:
    values = " and ".join(f"{value:.4f} ({phase})" for phase, value in correlations.items())
    return f"Log-probabilities correlate by {values}; the bound is {MIN_CORRELATION}."


def compare(
    engine: Engine,
    model: str,
    options: dict[str, Any],
    loads: dict[str, Load],
    rounds: int,
    together: bool,
) -> dict[str, Any]:
    stock, ours = engine.sides
    allowed, logprobs = dict(zip(engine.sides, plugins(engine), strict=True)), {}
    settings = {stock: options, ours: options | {"attention_backend": engine.backend}}
    seconds: dict[str, dict[str, list[float]]] = {load: {stock: [], ours: []} for load in loads}
    for names in [[stock, ours]] if together else [[stock], [ours]]:
        with ExitStack() as running:
            sides = []
            for name in names:
                print(f"Starting {name}. A first start may compile for minutes.", file=sys.stderr)
                sides.append(Side(engine, name, allowed[name]))
                running.callback(sides[-1].stop)
                sides[-1].ask("start", model, settings[name], loads)
            machine, *_ = [side.answer("did not start") for side in sides]
            for side in sides:
                side.ask("logprobs", *checks(loads.values()))
                logprobs[side.name] = side.answer("failed in the check")
            if ours in logprobs:
                correlations = agreement(logprobs[stock], logprobs[ours])
            for number, (name, load), side in product(range(1, rounds + 1), loads.items(), sides):
                # The seed is new each round, or the prefix cache would already hold the prompts.
                side.ask("seconds", load, f"{name} {number}")
                seconds[name][side.name].append(side.answer(f"failed in {name}"))
                print(f"Round {number} of {rounds}: {name}, {side.name}", file=sys.stderr)
    figures = {name: summary(load, seconds[name]) for name, load in loads.items()}
    return {"machine": machine, "correlations": correlations, "loads": figures}


def summary(load: Load, seconds: dict[str, list[float]]) -> dict[str, Any]:
    rates = {side: (load.tokens_in + load.tokens_out) / min(seconds[side]) for side in seconds}
    stock, ours = rates.values()
    return {
        "tokens_in": load.tokens_in,
        "tokens_out": load.tokens_out,
        "seconds": seconds,
        "tokens_per_second": rates,
        "ratio": ours / stock,
    }


def show(engine: Engine, results: dict[str, Any]) -> None:
    print("{model}, {weights} weights".format(**results), end=": ")
    print("{device}, {0} {engine}, PyTorch {torch}\n".format(engine.name, **results["machine"]))
    stock, ours = engine.sides
    print(f"| Load | Tokens in | Tokens out | Tokens/s, {stock} | Tokens/s, {ours} | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, load in results["loads"].items():
        numbers = load["tokens_in"], load["tokens_out"], *load["tokens_per_second"].values()
        print(f"| {name} | {' | '.join(f'{n:,.0f}' for n in numbers)} | {load['ratio']:.2f} |")
    print("\nThe rates count tokens in and out, also those that the prefix cache serves.")
    print(describe(results["correlations"]))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help=f"a checkpoint's folder or hub name, or a shape: {', '.join(SHAPES)}")
    add("--engine", choices=ENGINES, default="vllm", help="default: vllm")
    add("--loads", nargs="+", choices=LOADS, default=list(LOADS), help="default: all")
    add("--rounds", type=int, default=3, help="default: 3; the first may include compilation")
    add(
        "--engine-args",
        type=json.loads,
        default={},
        metavar="JSON",
        help="arguments of vllm.LLM or sglang.Engine for both sides, such as "
        """'{"kv_cache_dtype": "fp8_e4m3"}'""",
    )
    add(
        "--together",
        action=argparse.BooleanOptionalAction,
        help="the sides share the card, with a small cache each, and take turns, as they do for "
        "a shape; for a checkpoint, they run one after the other",
    )
    add("--json", type=Path, metavar="FILE", help="save the results, with every round's time")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not isinstance(args.engine_args, dict):
        parser.error("--engine-args must be a JSON object")
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"cannot write {args.json}")
    return args


def main() -> None:
    args = arguments()
    engine, shape = ENGINES[args.engine], SHAPES.get(args.model)
    together = bool(shape) if args.together is None else args.together
    options = engine.options | (engine.shared_card if together else engine.own_card)
    options |= (engine.random_weights if shape else {}) | args.engine_args
    results = {
        "engine": engine.name,
        "model": args.model,
        "weights": "random" if shape else "its own",
        "together": together,
        "engine_args": {name: value for name, value in options.items() if name != "hf_token"},
    }
    with tempfile.TemporaryDirectory() as folder:
        if shape:
            Path(folder, "config.json").write_text(json.dumps(shape))
        loads = {name: LOADS[name] for name in args.loads}
        model = folder if shape else args.model
        results |= compare(engine, model, options, loads, args.rounds, together)
    show(engine, results)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
