"""Two real SSH servers on loopback, each with a host key and a home folder of its own."""

import getpass
import os
import socket
import subprocess
import sys

import psutil

from tests.processes import Server, free_port, program, wait_until, worker_environment


def make_key(path):
    subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text().strip()


class SSHHosts:
    def __init__(self, folder):
        self.folder, self.ports, self.servers = folder, [free_port(), free_port()], {}
        self.keys = [make_key(folder / f"host{index}") for index in range(2)]
        make_key(folder / "user")
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        for index in range(2):
            self.start(index)

    def start(self, index):
        (home := self.folder / f"home{index}").mkdir(exist_ok=True)
        options = {
            "ListenAddress": f"127.0.0.1:{self.ports[index]}",
            "HostKey": self.folder / f"host{index}",
            "AuthorizedKeysFile": self.folder / "user.pub",
            "PasswordAuthentication": "no",
            "StrictModes": "no",
            "PidFile": "none",
            "SetEnv": " ".join(f'"{k}={v}"' for k, v in (worker_environment() | {"HOME": home}).items()),
        }
        config = self.folder / f"sshd{index}.conf"
        config.write_text("".join(f"{name} {value}\n" for name, value in options.items()))
        server = self.servers[index] = Server([program("sshd"), "-D", "-e", "-f", config], config.with_suffix(".log"))
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", self.ports[index])) == 0, explain=server.output)

    def stop(self, index):
        """Its connections drop too. A job is no descendant of the server, and goes on."""
        self.servers.pop(index).stop()

    def close(self):
        for index in list(self.servers):
            self.stop(index)
        for process in psutil.process_iter(["environ"]):  # what a failed test left
            if (process.info["environ"] or {}).get("HOME", "").startswith(str(self.folder / "home")):
                process.kill()

    def connections(self):
        key = {"private_key": (self.folder / "user").read_text(), "look_for_keys": False}
        return {"test_ssh": {"conn_type": "ssh", "login": getpass.getuser(), "extra": key}}

    def extras(self, hosts):
        return {
            "kind": "ssh",
            "ssh_conn_id": "test_ssh",
            "hosts": [f"127.0.0.1:{port}" for port in self.ports[:hosts]],
            "known_hosts": [f"[127.0.0.1]:{port} {key}" for port, key in zip(self.ports, self.keys, strict=True)],
            "python": sys.executable,
            "poll_interval": 0.3,
        }

    def jobs(self):
        return self.folder.glob("home*/.cache/tensorferry/jobs/*")

    def leftovers(self):
        return sorted(path.name for path in self.jobs())

    def has_settled(self):
        return all((job / "status").exists() for job in self.jobs())
