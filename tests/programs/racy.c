/* Eight threads race to send. It prints all that could differ between two runs. */
#include "common.h"
#include <pthread.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <x86intrin.h>

enum { THREADS = 8, ROUNDS = 6 };
static struct end end;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static volatile int unguarded;
static char order[THREADS * ROUNDS + 1], *next = order;

static void *sender(void *letter)
{
	for (int round = 0; round < ROUNDS; round++) {
		int seen = unguarded;
		pthread_mutex_lock(&lock);
		*next++ = end.slots[0][0] = (long)letter;
		send_from(&end, end.mr, end.slots[0]);
		complete(&end);
		pthread_mutex_unlock(&lock);
		usleep(random() % 20);
		unguarded = seen + 1;
	}
	return NULL;
}

static void server(struct end *end, const char *ip, int fixed)
{
	start_listening(end, ip);
	take_request(end);
	MUST(rdma_accept(end->id, retries(7)) == 0);
	for (int i = 0; i < THREADS * ROUNDS; i++) {
		receive_into(end, 0);
		complete(end);
	}
}

static void client(struct end *unused, const char *ip, int fixed)
{
	pthread_t threads[THREADS];
	unsigned drawn[2];
	resolve(&end, ip);
	MUST(rdma_connect(end.id, retries(7)) == 0);
	await(end.channel, RDMA_CM_EVENT_ESTABLISHED);
	for (long i = 0; i < THREADS; i++)
		MUST(pthread_create(&threads[i], NULL, sender, (void *)('a' + i)) == 0);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	MUST(getrandom(drawn, 4, 0) == 4 && read(open("/dev/urandom", O_RDONLY), drawn + 1, 4) == 4);
	printf("%s\n%d %d %p %p %x %x %x %llu %.9f\n", order, unguarded, getpid(), threads, malloc(1), drawn[0],
	       drawn[1], *(unsigned *)getauxval(AT_RANDOM), __rdtsc(), seconds());
}

int main(int argc, char **argv)
{
	return play(argc, argv, server, client);
}
