/* Every ibv_wr_* call and every getter of an extended CQ, as their man pages describe them. */
#include "common.h"

#define ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define IMM htonl(0x01020304)
#define QKEY 0x11
#define SENDS (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM)
/* One request, in a batch of its own. */
#define POST(flags, ...) do { \
		ibv_wr_start(x); x->wr_id = __LINE__; x->wr_flags = (flags); __VA_ARGS__; \
		MUST(ibv_wr_complete(x) == 0); \
	} while (0)
#define DONE(opcode, ...) do { POST(IBV_SEND_SIGNALED, __VA_ARGS__); sent(__LINE__, opcode); } while (0)

static struct { uint64_t word, result; char out[64], in[128]; } m = { .out = "0123456789" };
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq_ex *sends, *receives;
static struct ibv_qp *a, *b;
static struct ibv_qp_ex *x;
static struct ibv_ah_attr path = { .is_global = 1, .port_num = 1, .grh.hop_limit = 64 };

/* The loop of ibv_create_cq_ex(3), until it has given `count` completions and no more. */
static struct ibv_wc take(struct ibv_cq_ex *cq, int count)
{
	struct ibv_poll_cq_attr attr = {};
	struct ibv_wc wc = {};
	while (count > 0) {
		if (ibv_start_poll(cq, &attr) == ENOENT)
			continue;
		do {
			wc = (struct ibv_wc){
				.wr_id = cq->wr_id, .status = cq->status, .opcode = ibv_wc_read_opcode(cq),
				.vendor_err = ibv_wc_read_vendor_err(cq), .byte_len = ibv_wc_read_byte_len(cq),
				.qp_num = ibv_wc_read_qp_num(cq), .src_qp = ibv_wc_read_src_qp(cq),
				.wc_flags = ibv_wc_read_wc_flags(cq), .slid = ibv_wc_read_slid(cq),
				.sl = ibv_wc_read_sl(cq), .dlid_path_bits = ibv_wc_read_dlid_path_bits(cq),
			};
			wc.imm_data = wc.wc_flags & IBV_WC_WITH_INV ? ibv_wc_read_invalidated_rkey(cq) : ibv_wc_read_imm_data(cq);
			count--;
		} while (ibv_next_poll(cq) == 0);
		ibv_end_poll(cq);
	}
	MUST(count == 0 && ibv_start_poll(cq, &attr) == ENOENT);
	return wc;
}

static void sent(uint64_t wr_id, enum ibv_wc_opcode opcode)
{
	struct ibv_wc wc = take(sends, 1);
	if (wc.status || wc.wr_id != wr_id || wc.opcode != opcode || wc.qp_num != a->qp_num || wc.vendor_err) {
		fprintf(stderr, "line %lu: status %d, opcode %d\n", wr_id, wc.status, wc.opcode);
		exit(1);
	}
}

static void expect_one(void)
{
	struct ibv_sge sge = { (uintptr_t)m.in, sizeof(m.in), mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = 9, .sg_list = &sge, .num_sge = 1 }, *bad;
	MUST(ibv_post_recv(b, &wr, &bad) == 0);
}

static struct ibv_wc received(const char *text)
{
	size_t grh = b->qp_type == IBV_QPT_UD ? 40 : 0;
	struct ibv_wc wc = take(receives, 1);
	MUST(wc.status == 0 && wc.wr_id == 9 && wc.qp_num == b->qp_num && wc.opcode & IBV_WC_RECV);
	if (wc.byte_len != grh + strlen(text) || strcmp(m.in + grh, text)) {
		fprintf(stderr, "%u bytes '%s' came in place of '%s'\n", wc.byte_len, m.in + grh, text);
		exit(1);
	}
	memset(m.in, 0, sizeof(m.in));
	expect_one();
	return wc;
}

static void ready(struct ibv_qp *qp, struct ibv_qp *peer)
{
	int ud = qp->qp_type == IBV_QPT_UD, rc = qp->qp_type == IBV_QPT_RC;
	int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
		(ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
			(rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0),
		IBV_QP_SQ_PSN | (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0),
	};
	struct ibv_qp_attr attr = {
		.port_num = 1, .qkey = QKEY, .qp_access_flags = ACCESS, .ah_attr = path, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp_num, .max_dest_rd_atomic = 1, .max_rd_atomic = 1, .timeout = 18,
		.retry_cnt = 7, .rnr_retry = 7, .min_rnr_timer = 1,
	};
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - 1]) == 0);
}

static void pair(enum ibv_qp_type type, uint64_t operations)
{
	struct ibv_cq_init_attr_ex cq = { .cqe = 7, .wc_flags = IBV_WC_STANDARD_FLAGS };
	MUST((sends = ibv_create_cq_ex(pd->context, &cq)) && (receives = ibv_create_cq_ex(pd->context, &cq)));
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = ibv_cq_ex_to_cq(sends), .recv_cq = ibv_cq_ex_to_cq(receives), .cap = { 3, 7, 3, 1, 64 },
		.qp_type = type, .pd = pd, .send_ops_flags = operations,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
	};
	MUST((a = ibv_create_qp_ex(pd->context, &attr)) && (b = ibv_create_qp_ex(pd->context, &attr)));
	x = ibv_qp_to_qp_ex(a);
	ready(a, b);
	ready(b, a);
	expect_one();
}

static void setters(enum ibv_qp_type type)
{
	static char much[2000];
	uintptr_t out = (uintptr_t)m.out;
	struct ibv_sge sges[] = { { out, 1, mr->lkey }, { out + 4, 3, mr->lkey } };
	struct ibv_data_buf buffers[] = { { "in", 2 }, { "", 0 }, { "line", 4 } };
	struct ibv_send_wr *bad, plain = {
		.wr_id = 1, .sg_list = sges, .num_sge = 2, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
	};
	pair(type, SENDS);
	/* The setter alone says whether data is inline. */
	for (int round = 0; round < 4; round++) {
		int flags = IBV_SEND_SIGNALED | (round % 2 ? IBV_SEND_INLINE : 0);
#define SENDS_AS(text, setter) POST(flags, ibv_wr_send(x); setter); sent(__LINE__, IBV_WC_SEND); received(text)
		SENDS_AS("bytes", ibv_wr_set_inline_data(x, "bytes", 5));
		SENDS_AS("inline", ibv_wr_set_inline_data_list(x, 3, buffers));
		SENDS_AS("", ibv_wr_set_inline_data_list(x, 0, NULL));
		SENDS_AS("012", ibv_wr_set_sge(x, mr->lkey, out, 3));
		SENDS_AS("", ibv_wr_set_sge(x, mr->lkey, out, 0));
		SENDS_AS("0456", ibv_wr_set_sge_list(x, 2, sges));
		ibv_wr_start(x);
		ibv_wr_send(x);
		ibv_wr_set_sge(x, mr->lkey, out, 9);
		ibv_wr_abort(x);
		MUST(ibv_post_send(a, &plain, &bad) == 0);
		sent(1, IBV_WC_SEND);
		received("0456");
	}
	/* Inline data may look like an entry, as a buffer's description for the peer does. */
	struct ibv_sge description = { out, sizeof(description), mr->lkey };
	plain.sg_list = &(struct ibv_sge){ (uintptr_t)&description, sizeof(description) };
	plain.num_sge = 1;
	MUST(ibv_post_send(a, &plain, &bad) == 0);
	sent(1, IBV_WC_SEND);
	MUST(take(receives, 1).byte_len == 16 && memcmp(m.in, &description, 16) == 0);
	memset(m.in, 0, sizeof(m.in));
	for (size_t length = 60; length <= sizeof(much); length += 970) {
		ibv_wr_start(x);
		ibv_wr_send(x);
		ibv_wr_set_inline_data_list(x, 2, (struct ibv_data_buf[]){ { much, length }, { much, length } });
		MUST(ibv_wr_complete(x) != 0);
	}
}

static void operations(void)
{
	uintptr_t in = (uintptr_t)m.in, word = (uintptr_t)&m.word, result = (uintptr_t)&m.result;
	uint32_t key = mr->rkey;
	pair(IBV_QPT_RC, SENDS | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
	     IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
	     IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_SEND_WITH_INV | IBV_QP_EX_WITH_ATOMIC_WRITE);
	DONE(IBV_WC_SEND, ibv_wr_send_imm(x, IMM); ibv_wr_set_inline_data(x, "imm", 3));
	struct ibv_wc wc = received("imm");
	MUST(wc.opcode == IBV_WC_RECV && wc.wc_flags == IBV_WC_WITH_IMM && wc.imm_data == IMM);
	DONE(IBV_WC_RDMA_WRITE, ibv_wr_rdma_write_imm(x, key, in, IMM); ibv_wr_set_inline_data(x, "write", 5));
	wc = received("write");
	MUST(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.wc_flags == IBV_WC_WITH_IMM && wc.imm_data == IMM);

	DONE(IBV_WC_RDMA_WRITE, ibv_wr_rdma_write(x, key, word); ibv_wr_set_inline_data(x, &(uint64_t){ 5 }, 8));
	DONE(IBV_WC_FETCH_ADD, ibv_wr_atomic_fetch_add(x, key, word, 2); ibv_wr_set_sge(x, mr->lkey, result, 8));
	MUST(m.result == 5 && m.word == 7);
	DONE(IBV_WC_COMP_SWAP, ibv_wr_atomic_cmp_swp(x, key, word, 7, 11); ibv_wr_set_sge(x, mr->lkey, result, 8));
	MUST(m.result == 7 && m.word == 11);
	DONE(IBV_WC_ATOMIC_WRITE, ibv_wr_atomic_write(x, key, word, &(uint64_t){ 13 }));
	POST(IBV_SEND_SIGNALED | IBV_SEND_FENCE | IBV_SEND_INLINE, ibv_wr_rdma_read(x, key, word); ibv_wr_set_sge(x, mr->lkey, result, 8));
	wc = take(sends, 1);
	MUST(wc.status == 0 && wc.opcode == IBV_WC_RDMA_READ && wc.byte_len == 8 && m.result == 13);

	struct ibv_mw *window = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	struct ibv_mw_bind_info bind = { mr, word, 8, IBV_ACCESS_REMOTE_WRITE };
	uint32_t first = ibv_inc_rkey(window->rkey), second = ibv_inc_rkey(first);
	DONE(IBV_WC_BIND_MW, ibv_wr_bind_mw(x, window, first, &bind));
	DONE(IBV_WC_LOCAL_INV, ibv_wr_local_inv(x, first)); /* window->rkey stays stale */
	struct ibv_qp *sender = a;
	x = ibv_qp_to_qp_ex(a = b);
	DONE(IBV_WC_BIND_MW, ibv_wr_bind_mw(x, window, second, &bind));
	x = ibv_qp_to_qp_ex(a = sender);
	DONE(IBV_WC_SEND, ibv_wr_send_inv(x, second); ibv_wr_set_inline_data(x, "inv", 3));
	wc = received("inv");
	MUST(wc.wc_flags == IBV_WC_WITH_INV && wc.invalidated_rkey == second);

	/* Batches that wrap the CQ, each with one request that is not signaled. */
	for (int batch = 0; batch < 6; batch++) {
		POST(0, for (int i = 0; i < 3; i++) {
			x->wr_id = 3 * batch + i;
			ibv_wr_rdma_write(x, key, word);
			ibv_wr_set_inline_data(x, &x->wr_id, 8);
			x->wr_flags = IBV_SEND_SIGNALED;
		});
		usleep(2000);
		MUST(take(sends, 2).wr_id == 3 * batch + 2 && m.word == 3 * batch + 2);
	}
	POST(0, ibv_wr_rdma_read(x, key, word); ibv_wr_set_inline_data(x, "nonsense", 8));
	MUST(take(sends, 1).status == IBV_WC_LOC_QP_OP_ERR);
}

static void datagrams(void)
{
	pair(IBV_QPT_UD, SENDS);
	struct ibv_ah *ah = ibv_create_ah(pd, &path);
	DONE(IBV_WC_SEND, ibv_wr_send(x); ibv_wr_set_ud_addr(x, ah, b->qp_num, QKEY); ibv_wr_set_inline_data(x, "ud", 2));
	struct ibv_wc wc = received("ud");
	MUST(wc.wc_flags == IBV_WC_GRH && wc.src_qp == a->qp_num && wc.dlid_path_bits == 0);
	MUST(!path.dlid || (wc.slid == path.dlid && wc.sl == path.sl));
}

int main(void)
{
	struct ibv_port_attr port;
	MUST(pd = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0])));
	MUST(mr = ibv_reg_mr(pd, &m, sizeof(m), ACCESS | IBV_ACCESS_MW_BIND));
	MUST(ibv_query_port(pd->context, 1, &port) == 0 && ibv_query_gid(pd->context, 1, 0, &path.grh.dgid) == 0);
	path.dlid = port.lid;
	path.sl = port.lid ? 3 : 0;
	setters(IBV_QPT_RC);
	setters(IBV_QPT_UC);
	operations();
	datagrams();
	return 0;
}
