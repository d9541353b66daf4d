"""The templates in `templates/`. What goes into an HTML one is escaped."""

import functools

import jinja2


def render(template: str, **values: object) -> str:
    return _environment().get_template(f"{template}.jinja").render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(f"lorapod.{name}") for name in ("report", "console")]),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
