"""What a command's calls cost beside many standing regions."""

import subprocess
import sys
import tempfile
from pathlib import Path

from nodes.lab import run_scenario
from scripts.benchmarks.workloads import Figures, scenario

_PROGRAM = r"""
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

int main(int argc, char **argv)
{
	struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
	int standing = atoi(argv[1]), rounds = atoi(argv[2]);
	struct timespec start, end;

	for (int i = 0; i < standing + rounds; i++) {
		if (i == standing)
			clock_gettime(CLOCK_MONOTONIC, &start);
		/* Neighbours differ in their rights, so that each is a mapping of its own. */
		int rights = PROT_READ | i % 2 * PROT_WRITE;
		char *page = mmap(NULL, 4096, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		struct ibv_mr *mr = ibv_reg_mr(pd, page, 4096, 0);
		if (!mr || (i >= standing && (munmap(page, 4096) || ibv_dereg_mr(mr))))
			return 1;
	}
	clock_gettime(CLOCK_MONOTONIC, &end);
	double took = (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3;
	printf("%f", took / rounds);
}
"""


def round_time(standing: int, seconds: float) -> Figures:
    """A round maps a page, registers it, unmaps it and deregisters it, in real time."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "regions")
        build = ["gcc", "-xc", "-", "-o", str(program), "-libverbs"]
        subprocess.run(build, input=_PROGRAM, text=True, check=True)
        line = f"{program} {standing} {max(round(3000 * seconds), 10)}"
        result, trace = run_scenario(scenario({"nodes": {"node": {"command": line}}}))
    if not result.ok:
        sys.exit("\n".join(result.problems))
    return {"value": float(trace.output("node"))}
