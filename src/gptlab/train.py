"""Train one model, or with -m a sweep that ends in a verdict."""

from gptlab.application import run_application


def main(argv: list[str] | None = None) -> None:
    run_application("train", argv)


if __name__ == "__main__":
    main()
