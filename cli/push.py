import click
from polycone_cli import options
from polycone_cli.output import print_json, print_text
from polycone_cli.progress import report_progress


@click.command("push")
@click.argument("directory", metavar="DIR")
@click.argument("repo")
@click.option("--public", is_flag=True, help="Create a public repository, or push to an existing public one.")
@click.option("--overwrite-card", is_flag=True, help="Replace a README.md that polycone did not write.")
@click.option("--pull-request", is_flag=True, help="Propose a diff and a section for the card to the model in REPO.")
@click.option("--dry-run", is_flag=True, help="Check and list the files, without contacting the Hub.")
@options.as_json
def command(directory: str, repo: str, as_json: bool, **flags: bool) -> None:
    """Upload a report, a diff, or a repaired or hardened model to the Hugging Face Hub."""
    from polycone.report.io.hub import push

    with report_progress():
        upload = push(directory, repo, **flags)
    if as_json:
        print_json(upload)
        return
    visibility = "private" if upload.private else "public"
    summary = f"Pushed to {upload.repo} ({visibility}):" if upload.commit else f"Would push to {upload.repo}:"
    print_text(f"Opened {upload.pull_request}:" if upload.pull_request else summary)
    for name in upload.files:
        print_text(name, indent="  ")
    for name in upload.removed:
        print_text(f"removed, as it was stale: {name}", indent="  ")
    if "diff.json" in upload.files and "README.md" not in upload.files:
        print_text("To add this result to the model's own card, push to the model's repository with --pull-request.")
