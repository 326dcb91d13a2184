import argparse

import click
from polycone_cli import options
from polycone_cli.results import describe_invocation, finish_diff, finish_report


class _RecomputeCommand(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Parse `args`. A usage error must not leave an earlier recomputed pass in --out either."""
        try:
            return super().parse_args(context, list(args))
        except click.UsageError:
            from polycone.workflows.recompute import supersede_recomputed_pass

            parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            parser.add_argument("--out", nargs="?")
            parsed, other_args = parser.parse_known_args(args)
            if parsed.out:
                supersede_recomputed_pass(parsed.out, other_args)
            raise


@click.command("recompute", cls=_RecomputeCommand)
@click.argument("report")
@click.option("--answers", metavar="PATH", help="The answers directory, or an exported review.")
@click.option("--margin", type=float, help="A diff's new margin, from 0 to 1.")
@click.option("--thresholds", metavar="FILE", help="Replace the stored policy with this TOML file.")
@click.option("--rule", "rules", metavar="LINE", multiple=True, help="Change one line of the policy, in TOML.")
@options.compose(options.out, options.details, options.as_json)
def command(
    report: str,
    answers: str | None,
    margin: float | None,
    thresholds: str | None,
    rules: tuple[str, ...],
    out: str | None,
    details: bool,
    as_json: bool,
) -> None:
    """Decide a saved result again, with your own verdicts or another policy."""
    from polycone.report.diff import Diff
    from polycone.workflows.recompute import recompute

    result = recompute(report, answers, out, margin=margin, thresholds=thresholds, rules=rules)
    invocation = describe_invocation(out=out, answers=answers)
    if isinstance(result, Diff):
        finish_diff(result, as_json, details, {}, invocation)
    else:
        finish_report(result, as_json, details, invocation)
