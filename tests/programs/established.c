/* A correct pair, whose server looks at its CQ only once the connection is established. */
#include "common.h"

static void server(struct end *end, const char *ip, int fixed)
{
	start_listening(end, ip);
	take_request(end);
	receive_into(end, 0);
	MUST(rdma_accept(end->id, retries(7)) == 0);
	await(end->channel, RDMA_CM_EVENT_ESTABLISHED);
	complete(end);
}

static void client(struct end *end, const char *ip, int fixed)
{
	resolve(end, ip);
	MUST(rdma_connect(end->id, retries(7)) == 0);
	await(end->channel, RDMA_CM_EVENT_ESTABLISHED);
	send_from(end, end->mr, end->slots[0]);
	complete(end);
}

int main(int argc, char **argv) { return play(argc, argv, server, client); }
