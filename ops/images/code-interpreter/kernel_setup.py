"""Runs in each new kernel. It adds the forms of results that the SDK has beyond Jupyter's own."""

from collections.abc import Callable as _Callable


def _set_up() -> _Callable[[dict[str, str]], None]:
    """Everything is inside this function, so that the user's cells start with no names of berm's."""
    import json
    import os
    from typing import TYPE_CHECKING

    from IPython.core.formatters import BaseFormatter
    from IPython.core.getipython import get_ipython
    from IPython.lib.pretty import RepresentationPrinter
    from traitlets import Unicode

    if TYPE_CHECKING:
        from pandas import DataFrame

    class TableFormatter(BaseFormatter):  # type: ignore[misc]
        format_type = Unicode("application/x-table+json")
        print_method = Unicode("_repr_table_")
        _return_type = dict

    def columns(frame: "DataFrame") -> dict[str, list[object]]:
        """pandas's own JSON takes care of dates, missing values and NumPy's types."""
        table = json.loads(frame.to_json(orient="split", date_format="iso", double_precision=15, default_handler=str))
        return {str(name): [row[index] for row in table["data"]] for index, name in enumerate(table["columns"])}

    def as_json(value: object) -> object:
        try:
            return json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError, RecursionError):
            return None

    display = get_ipython().display_formatter
    tables = TableFormatter(parent=display)
    tables.for_type_by_name("pandas.core.frame", "DataFrame", columns)
    tables.for_type_by_name("pandas", "DataFrame", columns)
    display.formatters[tables.format_type] = tables
    for container in (dict, list):
        display.formatters["application/json"].for_type(container, as_json)

    # The SDK's users expect the text of a string to be the string itself, without quotes.
    def plain_string(value: str, printer: RepresentationPrinter, _is_cycle: bool) -> None:
        is_whole_result = len(printer.stack) == 1
        printer.text(value if is_whole_result else repr(value))

    display.formatters["text/plain"].for_type(str, plain_string)

    replaced: dict[str, str | None] = {}

    def set_variables(variables: dict[str, str]) -> None:
        """Undoes the previous call, and then sets the variables of one cell."""
        for name, value in replaced.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        replaced.clear()
        replaced.update({name: os.environ.get(name) for name in variables})
        os.environ.update(variables)

    return set_variables


_berm_set_variables = _set_up()
