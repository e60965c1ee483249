"""Is A better than B? Tune each arm, and add seeds until every comparison is settled."""

from gptlab.application import run_application


def main(argv: list[str] | None = None) -> None:
    run_application("compare", argv)


if __name__ == "__main__":
    main()
