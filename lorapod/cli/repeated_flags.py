"""The refusal of a flag that takes one value and is given two. Typer alone would take the last in silence."""

import copy
from typing import Any

from typer.core import TyperGroup, TyperOption


class StrictGroup(TyperGroup):
    """A group of commands, each of whose arguments are checked before it runs."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            flag = _conflicting_flag(command, arguments)
            if flag:
                context = command.context_class(command, parent=ctx, info_name=name)
                context.fail(f"{flag} is given more than once, with different values. Keep only one.")
        return name, command, arguments


def _conflicting_flag(command: Any, arguments: list[str]) -> str | None:
    """Parse the arguments with a copy of the command in which every flag may be repeated."""
    twin = copy.copy(command)
    twin.params = [copy.copy(param) for param in command.params]
    options = [param for param in twin.params if isinstance(param, TyperOption)]
    single = [option for option in options if not (option.multiple or option.is_flag)]
    for option in single:
        option.multiple = True
    context = twin.context_class(twin, resilient_parsing=True)  # The command itself reports any other mistake.
    values, _, _ = twin.make_parser(context).parse_args(list(arguments))
    return next((option.opts[0] for option in single if len(set(values.get(option.name, []))) > 1), None)
