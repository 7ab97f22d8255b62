"""A real RabbitMQ of a test's own. It, its Erlang node and its port mapper listen on loopback alone."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import kombu
import psutil
from kombu.exceptions import OperationalError

from .waiting import PATIENCE_SECONDS, free_port, is_running, until

# Debian's program on PATH is a wrapper, which runs this one as the system's own service.
PROGRAM = shutil.which("rabbitmq-server", path=f"/usr/lib/rabbitmq/bin{os.pathsep}{os.environ['PATH']}")
_ERLANG_FLAGS = (
    "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
    "+S 1:1 +SDcpu 1:1 +SDio 2 +sbwt none +sbwtdcpu none +sbwtdio none"
)


class RabbitMq:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.port = free_port()
        self.url = f"amqp://shop:hunter2@127.0.0.1:{self.port}//"
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\ndefault_user = shop\ndefault_pass = hunter2\n"
        )
        mapper_port = str(free_port())
        self._env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": mapper_port,
            "ERL_FLAGS": _ERLANG_FLAGS,
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "absent"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "log"),
        }
        self._mapper = subprocess.Popen(["epmd", "-address", "127.0.0.1", "-port", mapper_port])
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def start(self):
        with (self.folder / "output").open("a") as output:
            self.process = subprocess.Popen(
                [PROGRAM],
                cwd=self.folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        until(self._answers, 4 * PATIENCE_SECONDS, every=0.25)

    def kill(self):
        """kill -9, so that only what it had confirmed is sure to be there afterwards."""
        family = self._family()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        until(lambda: not any(is_running(member.pid) for member in family))

    def close(self):
        self._mapper.kill()
        self._mapper.wait()
        self.kill()

    def listening_on(self):
        members = [psutil.Process(self._mapper.pid), *self._family()]
        sockets = [each for member in members for each in member.net_connections()]
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}

    def _family(self):
        return (
            psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        )

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "output").read_text()
        with suppress(OperationalError), kombu.Connection(self.url) as connection:
            return connection.ensure_connection(max_retries=0).connected
        return False
