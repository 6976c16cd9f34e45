"""The process behind `tb.serve` and `serve --daemon`.

It reads its options as a line of JSON on standard input, and reports its addresses or its error on standard output.
"""

import json
import os
import sys
import threading
from typing import Any, TextIO

from tensorbroker._errors import Error
from tensorbroker.cli import logs
from tensorbroker.cli.lifecycle import Lifecycle
from tensorbroker.cli.serve import banner
from tensorbroker.config.options import Config
from tensorbroker.config.sources import gather

_TB_SERVE_DEFAULTS = {"bind": "tcp://127.0.0.1:0", "http": "127.0.0.1:0", "log_level": "warning"}


def _serve_parent(options: dict[str, Any], pipe: TextIO) -> None:
    """The variables are left out: they describe the host's broker, and not one that a program makes for itself."""
    lifecycle = Lifecycle(gather(options, {}, defaults=_TB_SERVE_DEFAULTS))
    lifeline = os.dup(0)
    # On Windows, loading a library can hang while standard input is being read.
    _redirect(0, os.open(os.devnull, os.O_RDONLY))

    def stop_with_parent() -> None:
        while os.read(lifeline, 1):  # The pipe closes when the parent ends, however it dies.
            pass
        lifecycle.stop("its parent has closed it, or ended")

    def ready(config: Config) -> None:
        address, http = config.bind.reachable().url(), config.http.reachable().url("http")
        _report(pipe, address=address, http=http, pid=os.getpid())

    threading.Thread(target=stop_with_parent, daemon=True).start()
    lifecycle.run(ready)


def _serve_detached(flags: dict[str, Any], pipe: TextIO) -> None:
    setup = gather(flags, os.environ, daemon=True)

    def ready(config: Config) -> None:
        assert config.log_file
        # Whoever reads the command's standard error would otherwise wait for the daemon to end.
        _redirect(2, logs.open_for_append(config.log_file))
        os.chdir(os.sep)
        _report(pipe, banner=banner(config), pid=os.getpid(), log_file=str(config.log_file), warnings=setup.warnings)

    Lifecycle(setup).run(ready)


def _report(pipe: TextIO, **fields: Any) -> None:
    """The parent reads one report, and no more."""
    if not pipe.closed:
        with pipe:
            print(json.dumps(fields), file=pipe)


def _redirect(standard: int, descriptor: int) -> None:
    os.dup2(descriptor, standard)
    os.close(descriptor)


def main() -> None:
    pipe = os.fdopen(os.dup(1), "w")
    _redirect(1, os.open(os.devnull, os.O_WRONLY))  # No other output may be taken for the report.
    serve = _serve_detached if "--daemon" in sys.argv else _serve_parent
    try:
        serve(json.loads(sys.stdin.readline()), pipe)
    except Error as error:
        _report(pipe, error=type(error).__name__, message=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
