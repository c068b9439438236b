/* Descriptors, paths and sockets, as Linux treats them. The argument names a case. */
#include "common.h"
#include <limits.h>
#include <netinet/udp.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

static struct end end;
static const char *ip;

static void move(int *descriptor, int copy, int expected)
{
	struct stat status;
	MUST(copy == expected && close(*descriptor) == 0);
	MUST(syscall(SYS_fstat, copy, &status) == 0 && S_ISCHR(status.st_mode));
	*descriptor = copy;
}

static void copies(void)
{
	struct rdma_cm_id *id;
	resolve(&end, ip);
	int *verbs = &end.id->verbs->cmd_fd, *cm = &end.channel->fd;
	for (int way = 0; way < 4; way++) {
		for (int *fd = verbs, to = 20 + way; fd; fd = fd == verbs ? cm : NULL, to += 10) {
			if (way == 3 && fd == cm)
				MUST(close(to = 0) == 0);
			move(fd, way == 0 ? dup2(*fd, to) : way == 1 ? dup3(*fd, to, O_CLOEXEC) :
				 fcntl(*fd, way == 2 ? F_DUPFD : F_DUPFD_CLOEXEC, to), to);
		}
		MUST(rdma_create_id(end.channel, &id, NULL, RDMA_PS_TCP) == 0);
		MUST(rdma_resolve_addr(id, NULL, address(ip, PORT), 1000) == 0);
		await(end.channel, RDMA_CM_EVENT_ADDR_RESOLVED);
		end.id = id;
		equip(&end);
		MUST(ibv_dereg_mr(end.mr) == 0);
	}
}

static int watch(int descriptor)
{
	int epoll = epoll_create1(0);
	MUST(epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, &(struct epoll_event){ EPOLLIN | EPOLLET }) == 0);
	return epoll;
}

static void one_edge(int epoll)
{
	struct epoll_event event;
	MUST(epoll_wait(epoll, &event, 1, 20000) == 1);
	MUST(epoll_wait(epoll, &event, 1, 10) == 0);
}

/* No event is read, and yet each gives an edge. */
static void edges(void)
{
	resolve(&end, ip);
	struct ibv_context *verbs = end.id->verbs;
	struct ibv_comp_channel *channel = ibv_create_comp_channel(verbs);
	int cm = watch(end.channel->fd), completions = watch(channel->fd), async = watch(verbs->async_fd);
	for (int i = 0; i < 3; i++) {
		struct rdma_cm_id *id;
		MUST(rdma_create_id(end.channel, &id, NULL, RDMA_PS_TCP) == 0);
		MUST(rdma_bind_addr(id, address(ip, 0)) == 0);
		MUST(rdma_resolve_addr(id, NULL, address(ip, PORT), 1000) == 0);
		one_edge(cm);

		struct ibv_cq *cq = ibv_create_cq(verbs, 4, NULL, channel, 0);
		struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
		struct ibv_qp_attr broken = { .qp_state = IBV_QPS_ERR };
		MUST(rdma_create_qp(id, NULL, &init) == 0 && ibv_req_notify_cq(cq, 0) == 0);
		end.id = id;
		receive_into(&end, 0);
		MUST(ibv_modify_qp(id->qp, &broken, IBV_QP_STATE) == 0);
		one_edge(completions);

		MUST(init.srq = ibv_create_srq(id->pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } }));
		id->qp = NULL;
		MUST(rdma_create_qp(id, NULL, &init) == 0 && ibv_modify_qp(id->qp, &broken, IBV_QP_STATE) == 0);
		one_edge(async); /* IBV_EVENT_QP_LAST_WQE_REACHED */
	}
}

/* By the kernel's ABI, since Debian's librdmacm is older than rdma_write_cm_event. */
static void written_event(void)
{
	int cm = open("/dev/infiniband/rdma_cm", O_RDWR);
	uint32_t id, event[84];
	struct { uint32_t cmd; uint16_t in, out; uint64_t uid, response, ps; } create = { 0, 24, 4, 77, (uintptr_t)&id, RDMA_PS_TCP };
	struct { uint32_t cmd; uint16_t in, out; uint64_t response; } get = { 12, 8, sizeof(event), (uintptr_t)event };
	struct { uint32_t cmd; uint16_t in, out; uint32_t id, reserved, event, status; uint64_t arg[38]; }
		put = { 24, 320, 0, .event = 18, .status = -5, .arg = { 0x1122334455667788 } };
	MUST(write(cm, &create, sizeof(create)) > 0);
	put.id = id;
	MUST(write(cm, &put, sizeof(put)) == sizeof(put));
	MUST(poll(&(struct pollfd){ cm, POLLIN }, 1, 0) == 1 && write(cm, &get, sizeof(get)) > 0);
	MUST(memcmp(event, (uint32_t[]){ 77, 0, id, 18, -5, 0x55667788, 0x11223344 }, 28) == 0);
	put.event = RDMA_CM_EVENT_ESTABLISHED;
	MUST(write(cm, &put, sizeof(put)) < 0 && errno == EINVAL);
}

static int is(const char *path, const char *expected)
{
	return path && strcmp(path, expected) == 0;
}

static void paths(void)
{
	char text[PATH_MAX];
	struct stat status;
	struct statfs ours, sysfs;
	sigset_t mask;
	const char *name = getenv("RDMALAB_DEVICE");
	int class = open("/sys/class", O_PATH), top = openat(class, "infiniband", O_PATH | O_NOFOLLOW);
	int device = openat(top, name, O_PATH | O_DIRECTORY), unused = dup(0);
	MUST(fstat(device, &status) == 0 && S_ISDIR(status.st_mode) && close(unused) == 0);
	MUST(chdir("/sys/class/infiniband") == 0 && is(getcwd(text, sizeof(text)), "/sys/class/infiniband"));
	MUST(dup(0) == unused && sigprocmask(0, NULL, &mask) == 0 && sigisemptyset(&mask));
	MUST(getcwd(text, 5) == NULL && errno == ERANGE);
	MUST(chdir("absent") < 0 && errno == ENOENT);
	MUST(fchdir(device) == 0 && chdir("node_guid") < 0 && errno == ENOTDIR);
	MUST(open("node_guid", O_WRONLY) < 0 && errno == EACCES);
	MUST(read(open("ports/1/state", O_RDONLY), text, 9) == 9 && memcmp(text, "4: ACTIVE", 9) == 0);
	MUST(is(realpath("ports/../..", text), "/sys/class/infiniband"));
	MUST(statfs(".", &ours) == 0 && statfs("/sys", &sysfs) == 0 && ours.f_type == sysfs.f_type);
	MUST(syscall(SYS_openat2, AT_FDCWD, "/sys/class/infiniband", (uint64_t[3]){ O_PATH }, 24) >= 0);
	MUST(chdir("../..") == 0 && access("net/lo", F_OK) == 0 && access("infiniband", F_OK) == 0);
	MUST(chdir("/dev/infiniband") == 0 && open("rdma_cm", O_RDWR | O_NOFOLLOW) > 50);
	MUST(fstat(open("uverbs0", O_PATH), &status) == 0 && S_ISCHR(status.st_mode));
}

static void arrives(int receiver, const char *expected)
{
	char text[16] = "";
	MUST(poll(&(struct pollfd){ receiver, POLLIN }, 1, 20000) == 1);
	MUST(recv(receiver, text, sizeof(text) - 1, 0) > 0 && is(text, expected));
}

static void datagrams(void)
{
	int receiver = socket(AF_INET, SOCK_DGRAM, 0), sender = socket(AF_INET, SOCK_DGRAM, 0);
	struct sockaddr_in to;
	struct iovec pieces[] = { { "ab", 2 }, { "cd", 2 } };
	union { struct cmsghdr header; char room[CMSG_SPACE(2)]; } control = { { CMSG_LEN(2), SOL_UDP, UDP_SEGMENT } };
	struct mmsghdr many[] = { { { &to, sizeof(to), pieces, 2 } }, { { &to, sizeof(to), pieces, 1 } } };
	MUST(bind(receiver, address("127.0.0.1", PORT), sizeof(to)) == 0);
	memcpy(&to, address("127.0.0.1", PORT), sizeof(to));
	MUST(sendto(sender, "x", 1, 0, (void *)&to, sizeof(to)) == 1);
	arrives(receiver, "x");
	memcpy(&to, address("127.0.0.1", PORT), sizeof(to));
	MUST(sendmmsg(sender, many, 2, 0) == 2 && many[0].msg_len == 4 && many[1].msg_len == 2);
	arrives(receiver, "abcd");
	arrives(receiver, "ab");
	memcpy(&to, address("127.0.0.1", PORT), sizeof(to));
	*(uint16_t *)CMSG_DATA(&control.header) = 3;
	MUST(sendmsg(sender, &(struct msghdr){ &to, sizeof(to), pieces, 2, &control, sizeof(control) }, 0) == 4);
	arrives(receiver, "abc");
	arrives(receiver, "d");
	MUST(connect(sender, address("127.0.0.1", PORT), sizeof(to)) == 0 && send(sender, "y", 1, 0) == 1);
	arrives(receiver, "y");
}

static void undumpable(void)
{
	MUST(prctl(PR_SET_DUMPABLE, 0) == 0 && rdma_create_event_channel());
}

int main(int argc, char **argv)
{
	MUST(argc == 2 && (ip = getenv("RDMALAB_ADDRESS")));
#define CASE(name) if (is(argv[1], #name)) return name(), 0
	CASE(copies);
	CASE(edges);
	CASE(written_event);
	CASE(paths);
	CASE(datagrams);
	CASE(undumpable);
	return 2;
}
