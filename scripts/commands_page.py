"""Build docs/commands.md from the command line's own definitions."""

from typer.main import get_command

from gnusnode.cli.app import app

HEADER = """\
# Commands

`gnusnode COMMAND --help` explains each flag. A command that acts on a node also takes `--home DIR`.
The daemon must run for `status`, `peers`, `dashboard`, `swarm invite` and `revoke`, `fleet`,
`policy`, `eval` of your own node, and `train`'s subcommands, `--traffic` and `--publish`. It must
be stopped for `reset`. The rest work either way.

An `export` to `-` or `/dev/stdout` goes to standard output. It replaces only an earlier export of
its kind, and `feedback export` no file.

`python -m scripts.reference` writes this page from the code.

| `gnusnode` | Does |
|---|---|
"""


def commands(group, path=()):
    """Each command that does something, with the words that name it."""
    for name, command in group.commands.items():
        is_group = hasattr(command, "commands")
        if not is_group or command.invoke_without_command:
            yield (*path, name), command
        if is_group:
            yield from commands(command, (*path, name))


def synopsis(parameter):
    if parameter.param_type_name == "argument":
        text = (parameter.metavar or parameter.name.upper()).removesuffix("...")
        text += "..." * (parameter.nargs == -1)
    else:
        text = "|".join(parameter.opts + parameter.secondary_opts)
        text += "" if parameter.is_flag else f"={value_of(parameter)}"
    return text if parameter.required else f"[{text}]"


def value_of(option):
    """Its default, or else what kind of thing it takes."""
    return option.default if option.default is not None else option.metavar or "..."


def row(path, command):
    shown = [each for each in command.params if not each.hidden and each.opts != ["--home"]]
    shown.sort(key=lambda each: each.param_type_name != "argument")
    usage = " ".join([*path, *map(synopsis, shown)]).replace("|", r"\|")
    summary = command.help.partition("\n\n")[0].replace("\n", " ")
    return f"| `{usage}` | {summary} |\n"


def page():
    return HEADER + "".join(row(*each) for each in commands(get_command(app)))
