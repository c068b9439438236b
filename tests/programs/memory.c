/* Right and wrong uses of registered memory, on two QPs of one process: `memory CASE [fixed]`. */
#include "common.h"

#include <stdint.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/wait.h>

#define PAGE 4096
#define RW (PROT_READ | PROT_WRITE)
#define ALL (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

static struct ibv_pd *pd;
static struct ibv_qp *a, *b;
static struct ibv_mr *scratch;
static char *text;
static int fixed;

static char *map(size_t size)
{
	char *pages = mmap(NULL, size, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(pages != MAP_FAILED);
	return pages;
}

static void map_at(char *where)
{
	MUST(mmap(where, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == where);
}

static struct ibv_mr *reg(void *start, size_t size)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, start, size, ALL); /* REGISTER */
	MUST(mr);
	return mr;
}

static struct ibv_qp *new_qp(void)
{
	struct ibv_cq *cq = ibv_create_cq(pd->context, 64, NULL, NULL, 0);
	struct ibv_qp_init_attr attr = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 8, 8, 1, 1, 16 } };
	struct ibv_qp *qp = ibv_create_qp(pd, &attr);
	MUST(qp);
	return qp;
}

static void join(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp_num, .max_dest_rd_atomic = 1, .max_rd_atomic = 1, .min_rnr_timer = 12,
		.timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = { .is_global = 1, .grh.hop_limit = 1, .port_num = 1 },
	};
	MUST(ibv_query_gid(qp->context, 1, 0, &attr.ah_attr.grh.dgid) == 0);
	MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
	attr.qp_state = IBV_QPS_RTR;
	MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			   IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
	attr.qp_state = IBV_QPS_RTS;
	MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			   IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC) == 0);
}

static void post(struct ibv_qp *qp, int opcode, int flags, struct ibv_mr *mr, unsigned size, struct ibv_mr *remote)
{
	struct ibv_sge sge = { (uintptr_t)mr->addr, size, mr->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = flags };
	if (remote)
		wr.wr.rdma.remote_addr = (uintptr_t)remote->addr, wr.wr.rdma.rkey = remote->rkey;
	MUST(ibv_post_send(qp, &wr, &bad) == 0); /* SEND */
}

static void receive(struct ibv_qp *qp, struct ibv_mr *mr)
{
	struct ibv_sge sge = { (uintptr_t)mr->addr, mr->length, mr->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
	MUST(ibv_post_recv(qp, &wr, &bad) == 0); /* RECEIVE */
}

static void finish(struct ibv_qp *qp)
{
	complete(&(struct end){ .cq = qp->send_cq });
}

static void peer_writes(struct ibv_mr *to, const char *what)
{
	strcpy(text, what);
	post(a, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, scratch, 16, to);
	finish(a);
}

static char *peer_reads(struct ibv_mr *from, unsigned size)
{
	post(a, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, scratch, size, from);
	finish(a);
	return text;
}

/* Each of these gives a page, and later puts another in its place. */

static char *a_page(void) { return map(PAGE); }
static void by_munmap(char *page) { MUST(munmap(page, PAGE) == 0); map_at(page); } /* UNMAP */
static void by_madvise(char *page) { MUST(madvise(page, PAGE, MADV_DONTNEED) == 0); }
static void by_mremap(char *page) { MUST(mremap(map(PAGE), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page) == page); }
static char *a_tail(void) { return map(2 * PAGE) + PAGE; }
static void by_shrinking(char *page) { MUST(mremap(page - PAGE, 2 * PAGE, PAGE, 0) != MAP_FAILED); map_at(page); }
static char *a_shared_page(void) { return mmap(NULL, PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0); }
static void by_removing(char *page) { MUST(madvise(page, PAGE, MADV_REMOVE) == 0); }
static void by_shmdt(char *page) { MUST(shmdt(page) == 0); map_at(page); }

static char *a_segment(void)
{
	int id = shmget(IPC_PRIVATE, PAGE, 0600);
	char *page = shmat(id, NULL, 0);
	MUST(shmctl(id, IPC_RMID, NULL) == 0);
	return page;
}

static char *the_heaps_end(void)
{
	free(malloc(1 << 16)); /* so that malloc needs no more of it */
	return (char *)(((uintptr_t)sbrk(3 * PAGE) + PAGE) & -PAGE);
}

static void by_brk(char *page) { MUST(brk(page) == 0 && brk(page + PAGE) == 0); }

static void lose(char *page, void (*replace)(char *))
{
	struct ibv_mr *mr = reg(page, PAGE);
	strcpy(page, "old");
	replace(page);
	strcpy(page, "new");
	if (fixed) {
		MUST(ibv_dereg_mr(mr) == 0);
		mr = reg(page, PAGE);
	}
	MUST(strcmp(peer_reads(mr, 16), fixed ? "new" : "old") == 0);
	peer_writes(mr, "peer");
	MUST(strcmp(page, fixed ? "peer" : "new") == 0 && strcmp(peer_reads(mr, 16), "peer") == 0);
}

static void unmapped(void) { lose(a_page(), by_munmap); }
static void mapped_over(void) { lose(a_page(), map_at); }
static void discarded(void) { lose(a_page(), by_madvise); }
static void moved_over(void) { lose(a_page(), by_mremap); }
static void shrunk(void) { lose(a_tail(), by_shrinking); }
static void removed(void) { lose(a_shared_page(), by_removing); }
static void detached(void) { lose(a_segment(), by_shmdt); }
static void trimmed(void) { lose(the_heaps_end(), by_brk); }

static void hole(void)
{
	char *pages = map(3 * PAGE);
	struct ibv_mr *mr = reg(pages, 3 * PAGE);
	memset(pages, 'a', 3 * PAGE);
	map_at(pages + PAGE);
	pages[0] = pages[PAGE] = pages[2 * PAGE] = 'b';
	peer_reads(mr, fixed ? PAGE : 3 * PAGE);
	MUST(text[0] == 'b' && (fixed || (text[PAGE] == 'a' && text[2 * PAGE] == 'b')));
}

/* These keep their pages, or can still reach them. */

static void harmless_calls(void)
{
	char *pages[] = { a_page(), a_shared_page() }, *page;
	for (int i = 0; i < 2; i++) {
		struct ibv_mr *mr = reg(page = pages[i], PAGE);
		MUST(madvise(page, PAGE, i ? MADV_DONTNEED : MADV_FREE) == 0);
		MUST(munmap(page + 1, PAGE) < 0 && mmap(page, PAGE, RW, MAP_SHARED | MAP_FIXED, 999, 0) == MAP_FAILED);
		MUST(execl("/", "/", NULL) < 0);
		peer_writes(mr, "peer");
		MUST(strcmp(page, "peer") == 0);
	}
	struct ibv_mr *mr = reg(page = a_page(), PAGE);
	MUST(mprotect(page, PAGE, PROT_NONE) == 0);
	peer_writes(mr, "hidden");
	memset(text, 0, 16);
	MUST(strcmp(peer_reads(mr, 16), "hidden") == 0);
}

static void grown(void)
{
	char *page = map(2 * PAGE); /* whose second half is in the way */
	struct ibv_mr *mr = reg(page, PAGE);
	char *moved = mremap(page, PAGE, 64 * PAGE, MREMAP_MAYMOVE);
	MUST(moved != MAP_FAILED && moved != page);
	peer_writes(mr, "peer");
	MUST(strcmp(moved, "peer") == 0);
}

static void in_a_file(void)
{
	char found[5];
	int file = memfd_create("pages", 0);
	MUST(ftruncate(file, 2 * PAGE) == 0);
	char *page = mmap(NULL, PAGE, RW, MAP_SHARED, file, PAGE);
	struct ibv_mr *mr = reg(page, PAGE);
	MUST(mprotect(page, PAGE, PROT_READ) == 0);
	peer_writes(mr, "first");
	MUST(strcmp(page, "first") == 0 && munmap(page, PAGE) == 0);
	peer_writes(mr, "peer");
	MUST(pread(file, found, 5, PAGE) == 5 && strcmp(found, "peer") == 0);
}

/* A child goes on with the QPs, while its parent becomes another program. */
static void after_exec(void)
{
	int ends[2];
	char byte, *page = a_page();
	struct ibv_mr *mr = reg(page, PAGE);
	strcpy(page, "old");
	MUST(pipe2(ends, O_CLOEXEC) == 0);
	if (fork()) {
		close(ends[0]);
		execlp("sleep", "sleep", "0.3", NULL);
	}
	close(ends[1]);
	MUST(read(ends[0], &byte, 1) == 0);
	scratch = reg(text, PAGE);
	puts(peer_reads(mr, 16));
}

/* Buffers. No receive waits for a SEND at first, so it stays with the adapter. */

static void send_changed(void)
{
	struct ibv_mr *in = reg(a_page(), PAGE);
	strcpy(text, "first");
	post(a, IBV_WR_SEND, IBV_SEND_SIGNALED | (fixed ? IBV_SEND_INLINE : 0), scratch, 16, NULL);
	strcpy(text, "second");
	receive(b, in);
	finish(a);
}

static void send_rewritten(void)
{
	struct ibv_mr *in = reg(a_page(), PAGE);
	strcpy(text, "same");
	post(a, IBV_WR_SEND, IBV_SEND_SIGNALED, scratch, 16, NULL);
	*(volatile char *)text = fixed ? 's' : 'n';
	receive(b, in);
	finish(a);
}

/* Each ACK wakes the spinning thread in the very nanosecond in which the next WRITE lands. */
static void seen_to_arrive(void)
{
	struct ibv_mr *to = reg(a_page(), PAGE);
	for (int round = 1; round <= 6; round++) {
		*text = round;
		post(a, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, scratch, 1, to);
		while (*(volatile char *)to->addr != round)
			continue;
	}
}

static void unsignalled_send(void)
{
	struct ibv_mr *in = reg(a_page(), PAGE), *other = reg(a_page(), PAGE);
	post(a, IBV_WR_SEND, 0, scratch, 16, NULL);
	text[0] += !fixed;
	post(a, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, other, 16, in);
	receive(b, in);
	finish(a);
	text[0]++;
}

static void send_unmapped(void)
{
	struct ibv_mr *in = reg(a_page(), PAGE), *out = reg(a_page(), PAGE);
	post(a, IBV_WR_SEND, IBV_SEND_SIGNALED, out, 16, NULL);
	if (fixed)
		MUST(ibv_modify_qp(a, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE) == 0);
	by_munmap(out->addr);
	receive(b, in);
	if (!fixed)
		finish(a);
}

static void read_changed(void)
{
	struct ibv_mr *in = reg(a_page(), PAGE), *to = reg(a_page(), PAGE);
	post(a, IBV_WR_SEND, 0, scratch, 16, NULL);
	post(a, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, to, 16, scratch);
	((char *)to->addr)[fixed ? 16 : 15] = 1;
	receive(b, in);
	finish(a);
}

/* The answer may come into the buffer that holds the request. */
static void receive_changed(void)
{
	struct ibv_mr *mine = reg(a_page(), PAGE), *theirs = reg(a_page(), PAGE);
	for (int inlined = 0; inlined < 2; inlined++) {
		receive(a, mine);
		receive(b, theirs);
		sprintf(mine->addr, "request %d", inlined);
		strcpy(text, "another buffer");
		post(a, IBV_WR_SEND, inlined ? IBV_SEND_INLINE : 0, fixed ? mine : scratch, 16, NULL);
		finish(b);
		post(b, IBV_WR_SEND, 0, theirs, 16, NULL);
		finish(a);
	}
}

/* A WRITE with immediate data takes a receive, but leaves its buffer alone. */
static void receive_unused(void)
{
	struct ibv_mr *in = reg(a_page(), PAGE);
	receive(b, in);
	strcpy(in->addr, "mine");
	post(a, IBV_WR_RDMA_WRITE_WITH_IMM, 0, scratch, 16, in);
	finish(b);
	receive(b, in);
	by_munmap(in->addr);
	peer_writes(reg(in->addr, PAGE), "peer");
}

static void receive_unmapped(void)
{
	struct ibv_mr *in = reg(a_page(), PAGE);
	receive(b, in);
	by_munmap(in->addr);
	post(a, IBV_WR_SEND, 0, scratch, 16, NULL);
	finish(b);
}

static void left_behind(void)
{
	struct ibv_mr *in = reg(a_page(), PAGE);
	receive(b, in);
	strcpy(in->addr, "freed");
	MUST(munmap(in->addr, PAGE) == 0);
	MUST(ibv_modify_qp(b, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE) == 0);
	MUST(ibv_destroy_qp(b) == 0 && ibv_dereg_mr(in) == 0);
}

/* Says whether a message was whole when its last byte came, and when it had completed. */
static void placement(void)
{
	struct ibv_mr *to = reg(map(3 * PAGE), 3 * PAGE);
	volatile char *last = (char *)to->addr + 3 * PAGE - 1;
	for (char round = 1; round <= 2; round++) {
		memset(text, round, 3 * PAGE);
		if (round == 1)
			post(a, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, scratch, 3 * PAGE, to);
		else
			post(a, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, to, 3 * PAGE, scratch);
		while (*last != round)
			;
		int early = memcmp(to->addr, text, 3 * PAGE);
		finish(a);
		printf("%s, then %s\n", early ? "torn" : "whole", memcmp(to->addr, text, 3 * PAGE) ? "torn" : "whole");
	}
}

/* Each region of two bytes lies in two pages. */
static void memlock(void)
{
	struct ibv_mr *mr, *last = NULL;
	int count = 0;
	for (; count < 100 && (mr = ibv_reg_mr(pd, text + PAGE - 1, 2, ALL)); count++)
		last = mr;
	printf("%d %s\n", count, strerrorname_np(errno));
	MUST(ibv_dereg_mr(last) == 0);
	reg(text + PAGE - 1, 2);
}

/* Makes each call again if it has failed, and says which did. */
#define TRY(name, call) for (int error; (error = (call)); printf("%s %s\n", name, strerrorname_np(abs(error))))

static void failing_verbs(void)
{
	struct ibv_sge sge = { (uintptr_t)text + PAGE, 16, scratch->lkey };
	struct ibv_recv_wr second = { 2, NULL, &sge, 1 }, first = { 1, &second, &sge, 1 }, *next = &first;
	struct ibv_device_attr device;
	struct ibv_port_attr port;
	struct ibv_wc wc;
	int found;

	TRY("get_device_list", ibv_get_device_list(NULL) ? 0 : EACCES); /* libibverbs hides the errno */
	TRY("open_device", ibv_open_device(pd->context->device) ? 0 : errno);
	TRY("query_device", ibv_query_device(pd->context, &device));
	TRY("query_port", ibv_query_port(pd->context, 1, &port));
	TRY("query_gid", ibv_query_gid(pd->context, 1, 0, &(union ibv_gid){ 0 }) ? errno : 0);
	TRY("query_pkey", ibv_query_pkey(pd->context, 1, 0, &(__be16){ 0 }) ? errno : 0);
	TRY("query_qp", ibv_query_qp(a, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
	TRY("post_recv", ibv_post_recv(b, next, &next));
	for (int i = 0; i < 2; i++)
		post(a, IBV_WR_SEND, 0, scratch, 16, NULL);
	usleep(20000);
	for (unsigned id = 1; id <= 2; id++) {
		do
			TRY("poll_cq", (found = ibv_poll_cq(b->recv_cq, 1, &wc)) < 0 ? found : 0);
		while (!found);
		MUST(wc.wr_id == id);
	}
	MUST(fcntl(pd->context->async_fd, F_SETFL, O_NONBLOCK) == 0);
	TRY("get_async_event", ibv_get_async_event(pd->context, &(struct ibv_async_event){ 0 }) && errno != EAGAIN ? errno : 0);
	TRY("destroy_qp", ibv_destroy_qp(a));
	TRY("dereg_mr", ibv_dereg_mr(scratch));
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;
	TRY("create_id", rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) ? errno : 0);
}

static void too_many_receives(void)
{
	struct ibv_sge sge = { (uintptr_t)text, 16, scratch->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
	int count = 0, error;
	while (!(error = ibv_post_recv(b, &wr, &bad)))
		count++;
	printf("%d %s\n", count, strerrorname_np(abs(error)));
}

#define CASE(name) { #name, name }

/* Its two sends go to the QP itself, and still succeed if that fails just behind them. */
static void unreliable(enum ibv_qp_type type)
{
	int ud = type == IBV_QPT_UD;
	struct ibv_cq *cq = ibv_create_cq(pd->context, 8, NULL, NULL, 0);
	struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.send_cq = cq, .recv_cq = cq, .qp_type = type, .cap = { 4, 4, 1, 1 }, .sq_sig_all = 1 });
	struct ibv_qp_attr attr;
	MUST(qp && !ibv_query_qp(a, &attr, IBV_QP_AV, &(struct ibv_qp_init_attr){ 0 }));
	attr.qp_state = IBV_QPS_INIT, attr.dest_qp_num = qp->qp_num;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
	attr.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | (ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	struct ibv_sge sge = { (uintptr_t)text, 16, scratch->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };
	wr.wr.ud.ah = ibv_create_ah(pd, &attr.ah_attr), wr.wr.ud.remote_qpn = qp->qp_num;
	MUST(!ibv_post_send(qp, &wr, &bad));
	for (int calls = 0; calls < 6; calls++) /* as if it went round a ring of buffers */
		MUST(!ibv_req_notify_cq(a->send_cq, 0));
	if (fixed)
		finish(qp);
	text[0]++;
	MUST(!ibv_post_send(qp, &wr, &bad));
	MUST(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	finish(qp);
}

/* It reads from its peer until a WRITE on another pair has landed, which a rule may lose. */
static void reads_until_written(void)
{
	struct ibv_mr *flag = reg(map(PAGE), PAGE), *copy = reg(map(PAGE), PAGE);
	struct ibv_qp *c = new_qp(), *d = new_qp();
	join(c, d), join(d, c);
	text[0] = 1;
	post(c, IBV_WR_RDMA_WRITE, 0, scratch, 1, flag);
	int reads = 0;
	for (; !*(volatile char *)copy->addr; reads++, finish(a))
		post(a, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, copy, 1, flag);
	printf("%d\n", reads);
}

static void uc_send_changed(void) { unreliable(IBV_QPT_UC); }
static void ud_send_changed(void) { unreliable(IBV_QPT_UD); }

int main(int argc, char **argv)
{
	static const struct { const char *name; void (*run)(void); } cases[] = {
		CASE(unmapped), CASE(mapped_over), CASE(discarded), CASE(moved_over), CASE(shrunk), CASE(removed),
		CASE(detached), CASE(trimmed), CASE(hole), CASE(harmless_calls), CASE(grown), CASE(in_a_file),
		CASE(after_exec), CASE(send_changed), CASE(send_rewritten), CASE(unsignalled_send), CASE(send_unmapped),
		CASE(read_changed), CASE(receive_changed), CASE(left_behind), CASE(placement), CASE(memlock),
		CASE(failing_verbs), CASE(too_many_receives), CASE(receive_unused), CASE(receive_unmapped),
		CASE(seen_to_arrive), CASE(reads_until_written), CASE(uc_send_changed), CASE(ud_send_changed),
	};
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;

	MUST(argc > 1 && devices && (context = ibv_open_device(devices[0])) && (pd = ibv_alloc_pd(context)));
	fixed = argc > 2;
	scratch = reg(text = map(4 * PAGE), 4 * PAGE);
	a = new_qp(), b = new_qp();
	join(a, b);
	join(b, a);
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++)
		if (strcmp(argv[1], cases[i].name) == 0)
			return cases[i].run(), 0;
	return 2;
}
