"""The templates in `templates/`. What goes into an HTML one is escaped."""

import functools

import jinja2


def render(template: str, **values: object) -> str:
    return environment("lorapod.report").get_template(f"{template}.jinja").render(values)


@functools.cache
def environment(*packages: str) -> jinja2.Environment:
    """Return the environment that finds templates in these packages."""
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package) for package in packages]),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
