/* An MPI job in which every rank talks to every other. */
#include <mpi.h>
#include <stdio.h>

#define MOST_RANKS 64

int main(int argc, char **argv)
{
	int rank, ranks, wrong = 0, heard[MOST_RANKS];
	MPI_Request requests[2 * MOST_RANKS];

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int peer = 0; peer < ranks; peer++) {
		MPI_Irecv(&heard[peer], 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[2 * peer]);
		MPI_Isend(&rank, 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[2 * peer + 1]);
	}
	for (int n = 0; n < 2 * ranks; n++)
		MPI_Wait(&requests[n], MPI_STATUS_IGNORE);
	for (int peer = 0; peer < ranks; peer++)
		wrong += heard[peer] != peer;
	if (!rank && !wrong)
		printf("%d ranks talked\n", ranks);
	MPI_Finalize();
	return wrong;
}
