"""A list of hosts, each reached through Airflow's `SSHHook`. `keeper.py` is what runs there."""

import base64
import inspect
import json
import shlex
import tempfile
from collections import Counter
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

import paramiko  # type: ignore[import-untyped]
from airflow.providers.ssh.hooks.ssh import SSHHook

from tensorferry import __version__
from tensorferry.errors import RequestError, StageError, TensorferryError
from tensorferry.hooks import keeper
from tensorferry.hooks.pool import (
    ABANDONED,
    REMOVED,
    VERSION_ARGUMENTS,
    WORKER_ARGUMENTS,
    Blame,
    Ending,
    Launch,
    Pool,
    Report,
    on_each,
    require_worker,
)
from tensorferry.hooks.pool_settings import PoolSettings
from tensorferry.stages.worker import COORDINATOR_VARIABLE, INDEX_VARIABLE

_CONNECT_S = 15
_CALL_S = 60

# The only command line that a host sees. Everything else, secrets included, arrives on standard input.
_ANSWER_MARK = "@tensorferry-answer "  # a login script may print too
_CALL = (
    "import json,sys;source,name,given=json.load(sys.stdin);names={};exec(source,names);"
    f'print("{_ANSWER_MARK}"+json.dumps(names[name](*given)))'
)
_ENDINGS = {
    "": REMOVED,
    "abandoned": ABANDONED,
    "lost": Ending("vanished, as when its machine is restarted or preempted", Blame.MACHINE),
}


class SSHPool(Pool):
    def __init__(self, settings: PoolSettings) -> None:
        super().__init__(settings)
        if not settings.ssh_conn_id and not settings.hosts:
            raise RequestError("An ssh pool needs hosts, or an ssh_conn_id that has a host.")
        known = _known_hosts(settings.known_hosts)
        self._hooks = [self._hook(_address(host), known) for host in settings.hosts or [""]]
        self._offsets = Counter[str]()
        self._source = inspect.getsource(keeper)
        python = settings.python or "python3"
        home = "~/" if python.startswith("~/") else ""
        self._command = f"{home}{shlex.quote(python.removeprefix(home))} -I -c {shlex.quote(_CALL)}"

    def size(self) -> int:
        return len(self._hooks)

    def find(self, prefix: str) -> list[str]:
        found = on_each(self.size(), lambda index: self._call(index, "find", self.settings.folder))
        return sorted({name for names in found for name in names if name.rpartition("-")[0] == prefix})

    def start(self, name: str, launch: Launch) -> None:
        if launch.host_count > self.size():
            raise RequestError(f"workers is {launch.host_count}, but the pool has {self.size()} host(s).")
        coordinator = self._coordinator() if launch.host_count > 1 else ""

        def start_on(index: int) -> None:
            env = {**launch.env, INDEX_VARIABLE: str(index), COORDINATOR_VARIABLE: coordinator}
            job = (WORKER_ARGUMENTS, launch.order.decode(), env, self.settings.abandon_after)
            self._call(index, "start", self.settings.folder, f"{name}.{index}", *job)

        on_each(launch.host_count, start_on)

    def poll(self, name: str, host_count: int) -> list[Report]:
        return on_each(host_count, lambda index: self._report(index, f"{name}.{index}"))

    def remove(self, name: str) -> None:
        def remove_on(index: int) -> None:
            try:
                self._call(index, "remove", self.settings.folder, name)
            except StageError:  # the connection may have been dropped since it was last used
                self._call(index, "remove", self.settings.folder, name)

        on_each(self.size(), remove_on)

    def check(self) -> str:
        def check_on(index: int) -> None:
            status, line = self._call(index, "run_python", VERSION_ARGUMENTS, self.settings.env)
            require_worker(status, line, f"The Python on {self._name(index)}")

        on_each(self.size(), check_on)
        return f"{self.size()} host(s) have Tensorferry {__version__}."

    def close(self) -> None:
        for hook in self._hooks:
            _disconnect(hook)

    def _hook(self, address: SplitResult, known: paramiko.HostKeys) -> SSHHook:
        conn_id = self.settings.ssh_conn_id or None
        hook = SSHHook(conn_id, address.hostname or "", address.username, port=address.port, conn_retry_attempts=1)
        hook.conn_timeout = hook.conn_timeout or _CONNECT_S
        # The SSH connection can pin only one key, for all hosts.
        if keys := known.lookup(hook.remote_host if hook.port == 22 else f"[{hook.remote_host}]:{hook.port}"):
            hook.host_key, hook.no_host_key_check = next(iter(keys.values())), False
        return hook

    def _coordinator(self) -> str:
        address = _address(self.settings.coordinator)
        host = address.hostname or self._hooks[0].remote_host
        return f"{f'[{host}]' if ':' in host else host}:{address.port or self._call(0, 'free_port')}"

    def _report(self, index: int, part: str) -> Report:
        try:
            seen = self._call(index, "poll", self.settings.folder, part, self._offsets[part])
        except TensorferryError as error:
            return Report(unreachable=str(error))
        self._offsets[part], status = seen["offset"], seen["status"]
        ending = None if status is None else _ENDINGS.get(status) or Ending.of_status(int(status))
        return Report(base64.b64decode(seen["output"]), ending)

    def _name(self, index: int) -> str:
        return self.settings.hosts[index] if self.settings.hosts else self._hooks[index].remote_host

    def _call(self, index: int, function: str, *arguments: Any) -> Any:
        """Call one of `keeper`'s functions on a host."""
        hook, host = self._hooks[index], self._name(index)
        try:
            stdin, stdout, _ = hook.get_conn().exec_command(self._command, timeout=_CALL_S)
            with stdout.channel as channel:
                channel.set_combine_stderr(True)
                # If Python is missing, the channel closes early, and what the shell printed says why.
                with suppress(OSError):
                    stdin.write(json.dumps([self._source, function, arguments]))
                stdin.close()
                text = stdout.read().decode(errors="replace")
                if (status := channel.recv_exit_status()) < 0:
                    raise EOFError("the connection was dropped")
        except (paramiko.SSHException, OSError, EOFError) as error:
            _disconnect(hook)
            if isinstance(error, paramiko.BadHostKeyException) or "not found in known_hosts" in str(error):
                raise RequestError(
                    f"The host key of {host} is not the expected one. Put it in the pool's known_hosts. {error}"
                ) from None
            is_refusal = isinstance(error, paramiko.AuthenticationException) and "timeout" not in str(error)
            reason = str(error) or type(error).__name__
            raise (RequestError if is_refusal else StageError)(f"Cannot reach {host} over SSH: {reason}") from None
        if status or _ANSWER_MARK not in text:
            last_line = text.strip().rpartition("\n")[2]
            raise RequestError(f"The pool's Python failed on {host} with status {status}: {last_line}")
        return json.JSONDecoder().raw_decode(text.partition(_ANSWER_MARK)[2])[0]


def _disconnect(hook: SSHHook) -> None:
    if hook.client:
        hook.client.close()
    vars(hook).pop("host_proxy", None)  # a ProxyCommand serves one connection, and the hook would keep it


def _address(text: str) -> SplitResult:
    try:
        address = urlsplit(f"//{text.removeprefix('ssh://').rstrip('/')}")
        if text and not (address.hostname and address.port != 0 and not address.path and not address.password):
            raise ValueError
    except ValueError:
        raise RequestError(f"{text.rpartition('@')[2]!r} is not [user@]host[:port].") from None
    return address


def _known_hosts(lines: list[str]) -> paramiko.HostKeys:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write("\n".join(lines))
        file.flush()
        try:
            return paramiko.HostKeys(file.name)
        except paramiko.hostkeys.InvalidHostKey as error:
            raise RequestError(f"The pool's known_hosts has a damaged line: {error.line}") from None
