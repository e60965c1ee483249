"""Write a trained model as safetensors, config and tokenizer, for `transformers` where it can."""

from pathlib import Path

from gptlab.arguments import build_model_parser, open_model
from gptlab.errors import handle_command_errors
from gptlab.terminal import escape_control_characters


def main(argv: list[str] | None = None) -> None:
    parser = build_model_parser("export", __doc__)
    parser.add_argument("dest", type=Path, metavar="DEST", help="a new directory or an export")
    parser.set_defaults(device="cpu")
    options = parser.parse_args(argv)
    with handle_command_errors():
        trained = open_model(options)
        from gptlab.huggingface.architectures import ARCHITECTURES
        from gptlab.huggingface.export import export_model

        if shape := export_model(trained, options.dest.expanduser()):
            lines = [f"Wrote {options.dest}, which transformers loads as a {shape.name} model."]
        else:
            lines = [f"Wrote {options.dest}, but not in a shape that transformers loads."]
            for shape in ARCHITECTURES:
                settings = shape.find_incompatible_settings(trained.config.model)
                lines.append(f"Not {shape.name}-shaped: {', '.join(settings)}.")
        print(escape_control_characters("\n".join(lines)))


if __name__ == "__main__":
    main()
