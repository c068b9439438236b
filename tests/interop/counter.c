/* Fetch-and-add on an RC QP that is connected by hand, as to hardware with no CM.
 *
 *   counter serve|add PEER_IPV4 COUNT
 *
 * Prints its QPN, rkey and address. The peer has QPN 0x100, rkey 0x1000 and address 0x10000, and
 * both start at PSN 0. `add` prints what each addition fetched, and `serve` its final count.
 */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static volatile uint64_t word;

#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    struct ibv_device **device = ibv_get_device_list(NULL);
    while (*device && strcmp(ibv_get_device_name(*device), "rxe0")) device++;
    MUST(*device);
    struct ibv_context *context = ibv_open_device(*device);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 4, NULL, NULL, 0);
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    struct ibv_mr *mr = ibv_reg_mr(pd, (void *)&word, sizeof word, access);
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1},
                                    .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    MUST(mr && qp);

    /* On rxe a retry_cnt of 7 never ends, so the peer may start late. */
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = access, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = 0x100, .max_dest_rd_atomic = 1, .max_rd_atomic = 1, .timeout = 16, .retry_cnt = 7,
        .ah_attr = {.is_global = 1, .port_num = 1,
                    .grh = {.sgid_index = 1, .hop_limit = 1, .dgid.raw = {[10] = 0xff, 0xff}}}};
    MUST(inet_pton(AF_INET, argv[2], attr.ah_attr.grh.dgid.raw + 12) == 1);
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                        IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
    printf("%#x %#x %p\n", qp->qp_num, mr->rkey, mr->addr);
    fflush(stdout);

    int count = atoi(argv[3]);
    if (!strcmp(argv[1], "serve")) {
        while (word < count) usleep(1000); /* an atomic completes nothing at its target */
        printf("%lu\n", word);
        return 0;
    }
    struct ibv_sge sge = {(uintptr_t)&word, sizeof word, mr->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                                   .wr.atomic = {.remote_addr = 0x10000, .rkey = 0x1000, .compare_add = 1}};
    while (count--) {
        struct ibv_wc wc;
        MUST(!ibv_post_send(qp, &wr, &bad));
        while (!ibv_poll_cq(cq, 1, &wc)) usleep(1000);
        MUST(wc.status == IBV_WC_SUCCESS);
        printf("%lu\n", word);
    }
    return 0;
}
