/* Uses the device from two threads, and then has the fault that it is given, if any. */
#include "common.h"
#include <pthread.h>

static int shared;
static char *volatile block;

static void *use_device(void *racing)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = ibv_open_device(devices[0]);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	MUST(ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }) == 0 && !ibv_destroy_cq(cq) && !ibv_close_device(context));
	ibv_free_device_list(devices);
	if (racing)
		shared++;
	return NULL;
}

static void *lose(void *unused)
{
	for (int i = 0; i < 9; i++)
		block = malloc(99);
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t thread;
	pthread_create(&thread, NULL, use_device, strcmp(argv[1], "race") ? NULL : &shared);
	usleep(20000);
	shared++;
	pthread_join(thread, NULL);
	if (!strcmp(argv[1], "leak"))
		lose(NULL);
	if (!strcmp(argv[1], "overflow"))
		(block = malloc(8))[8] = 1;
	return 0;
}
