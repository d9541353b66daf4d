"""The `lorapod` command."""


def main() -> None:
    from lorapod.cli.app import app

    app(prog_name="lorapod")
