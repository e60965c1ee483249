from analysis.conftest import no_drawing, summarise  # noqa: F401
