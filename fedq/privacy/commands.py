from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def privacy(
    rate: Annotated[float, typer.Option(help="The chance that a step samples a given record.")],
    steps: Annotated[int, typer.Option(help="Steps in all, over every update.")],
    noise: Annotated[
        float | None, typer.Option(help="σ, the noise as a multiple of the clipping norm.")
    ] = None,
    epsilon: Annotated[
        float | None, typer.Option(help="A budget, for which to find the least σ.")
    ] = None,
    delta: Annotated[float, typer.Option(help="δ of (ε, δ)-differential privacy.")] = 1e-5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find the ε of DP-SGD, or the noise that a budget needs.

    \b
    Examples:
      fedq privacy --rate 0.01 --noise 1.0 --steps 1000
      fedq privacy --rate 0.01 --epsilon 3 --steps 1000 --json
    """
    import json
    from decimal import ROUND_CEILING, Context

    from fedq.contract import Charge
    from fedq.errors import FedqError
    from fedq.privacy import accountant

    _require("rate", rate, 1e-12, 1)
    _require("steps", steps, 1, 1e12)
    _require("delta", delta, 1e-30, 0.5)
    # Up, so that neither the noise nor the ε that is shown flatters.
    rounded = Context(prec=5, rounding=ROUND_CEILING).create_decimal_from_float
    if noise is not None and epsilon is None:
        _require("noise", noise, 1e-3, 1e9)
    elif epsilon is not None and noise is None:
        _require("epsilon", epsilon, 1e-3, 1000)
        least = accountant.calibrate(lambda noise: [Charge(rate, noise, steps)], epsilon, delta)
        noise = float(rounded(least))
    else:
        raise FedqError(
            "Give one of --noise and --epsilon.",
            "--noise finds the ε that it spends; --epsilon finds the noise that it needs.",
        )
    spent = accountant.epsilon([Charge(rate, noise, steps)], delta)
    if as_json:
        answer = {"epsilon": spent, "delta": delta, "noise": noise, "rate": rate, "steps": steps}
        print(json.dumps(answer))
    else:
        print(f"ε = {rounded(spent):g} at δ = {delta:g}, with noise σ = {noise:g}")


def _require(option: str, value: float, least: float, most: float) -> None:
    from fedq.errors import FedqError

    if not least <= value <= most:
        raise FedqError(f"--{option} is {value}, and must be from {least:g} to {most:g}.")
