/* allreduce [DOUBLES [ROUNDS]]: sums a vector over all ranks, and checks every element.
 * With $ABORT, that rank aborts the job. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	int count = argc > 1 ? atoi(argv[1]) : 16384, rounds = argc > 2 ? atoi(argv[2]) : 3;
	int rank, ranks, length, wrong = 0, all_wrong = 0;
	char host[MPI_MAX_PROCESSOR_NAME];
	double *mine = malloc(count * sizeof(double)), *sums = malloc(count * sizeof(double)), took = 0;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MPI_Get_processor_name(host, &length);
	printf("rank %d on %s\n", rank, host);
	fflush(stdout);
	if (getenv("ABORT") && atoi(getenv("ABORT")) == rank)
		MPI_Abort(MPI_COMM_WORLD, 3);
	for (int round = 0; round < rounds; round++) {
		for (int i = 0; i < count; i++)
			mine[i] = (rank + 1.0) * (i + round);
		MPI_Barrier(MPI_COMM_WORLD);
		took = MPI_Wtime();
		MPI_Allreduce(mine, sums, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
		took = MPI_Wtime() - took;
		for (int i = 0; i < count; i++)
			wrong += sums[i] != ranks * (ranks + 1.0) / 2 * (i + round);
	}
	MPI_Reduce(&wrong, &all_wrong, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
	if (rank == 0)
		printf("%d ranks, %d wrong sums, the last round took %.1f us\n", ranks, all_wrong,
		       took * 1e6);
	MPI_Finalize();
	return wrong != 0;
}
