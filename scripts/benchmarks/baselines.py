"""What this machine does with bare UDP on loopback."""

import json
import shutil
import socket
import statistics
import subprocess
import sys
import time

import trio

DATAGRAM = 4112  # a BTH, 4,096 bytes and an ICRC
LOOPBACK = "127.0.0.1"


def iperf3_goodput(seconds: float) -> dict[str, float]:
    """Gbit/s that arrive, with the same socket buffers that a node asks for."""
    if not shutil.which("iperf3"):
        sys.exit("the write row's baseline needs iperf3")
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = str(probe.getsockname()[1])
    with open("/proc/sys/net/core/rmem_max") as limit:
        buffer = str(min(int(limit.read()), 4 << 20))
    serve = ["iperf3", "--server", "--one-off", "--bind", LOOPBACK, "--port", port, "--forceflush"]
    send = ["iperf3", "--client", LOOPBACK, "--port", port, "--udp", "--bitrate", "0", "--json"]
    send += ["--length", str(DATAGRAM), "--window", buffer, "--time", str(max(round(seconds), 1))]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            next(line for line in server.stdout if "listening" in line)
            done = subprocess.run(send, capture_output=True, check=True, timeout=seconds + 60)
        finally:
            server.kill()
    total = json.loads(done.stdout)["end"]["sum"]
    return {"value": total["bits_per_second"] * (1 - total["lost_percent"] / 100) / 1e9}


def udp_round_trip(seconds: float) -> dict[str, float]:
    """The median in microseconds, for 64 bytes between two processes on trio's sockets."""
    command = [sys.executable, __file__, str(seconds + 60)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as echo:
        try:
            assert echo.stdout
            return {"value": trio.run(_ping, int(echo.stdout.readline()), seconds)}
        finally:
            echo.kill()


async def _ping(port: int, seconds: float) -> float:
    times = []
    with trio.socket.socket(type=socket.SOCK_DGRAM) as udp:
        await udp.connect((LOOPBACK, port))
        end = time.monotonic() + seconds
        while (began := time.monotonic()) < end:
            await udp.send(bytes(64))
            await udp.recv(64)
            times.append(time.monotonic() - began)
    return statistics.median(times) * 1e6


async def _echo(seconds: float) -> None:
    with trio.socket.socket(type=socket.SOCK_DGRAM) as udp, trio.move_on_after(seconds):
        await udp.bind((LOOPBACK, 0))
        print(udp.getsockname()[1], flush=True)
        message, peer = await udp.recvfrom(64)
        await udp.connect(peer)
        while True:
            await udp.send(message)
            message = await udp.recv(64)


if __name__ == "__main__":
    trio.run(_echo, float(sys.argv[1]))
