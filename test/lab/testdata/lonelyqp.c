// lonelyqp DEVICE [GID_INDEX PEER_IPV4] holds one RC QP until it is killed. It makes the QP on
// a thread that then exits, as NCCL's set-up threads do. Given a peer, it sends to a QP that
// the peer does not have, until its retries run out.
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;

static void require(int holds, const char *what)
{
	if (!holds) {
		perror(what);
		exit(1);
	}
}

static void *make_qp(void *unused)
{
	struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {.max_send_wr = 1, .max_recv_wr = 1}};
	qp = ibv_create_qp(pd, &attr);
	return unused;
}

static void send_in_vain(int gid_index, const char *peer)
{
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = 0xabcd, .timeout = 10, .retry_cnt = 2,
				   .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = gid_index, .hop_limit = 1, .dgid.raw = {[10] = 0xff, 0xff}}}};
	require(inet_pton(AF_INET, peer, &attr.ah_attr.grh.dgid.raw[12]) == 1, "the peer");
	require(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER), "RTR");
	attr.qp_state = IBV_QPS_RTS;
	require(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC), "RTS");
	struct ibv_send_wr send = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;
	require(!ibv_post_send(qp, &send, &bad), "posting");
	struct ibv_wc done;
	while (ibv_poll_cq(cq, 1, &done) == 0)
		usleep(10000);
	printf("%s\n", ibv_wc_status_str(done.status));
}

int main(int argc, char **argv)
{
	require(argc == 2 || argc == 4, "the arguments");
	setlinebuf(stdout);
	struct ibv_device **device = ibv_get_device_list(NULL);
	while (device && *device && strcmp(ibv_get_device_name(*device), argv[1]) != 0)
		device++;
	require(device && *device, "finding the device");
	struct ibv_context *context = ibv_open_device(*device);
	require(context != NULL, "opening the device");
	pd = ibv_alloc_pd(context);
	cq = ibv_create_cq(context, 2, NULL, NULL, 0);
	require(pd && cq, "the domain and the queue");

	pthread_t thread;
	require(!pthread_create(&thread, NULL, make_qp, NULL) && !pthread_join(thread, NULL) && qp, "making the QP");
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1};
	require(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS), "INIT");
	printf("QP 0x%06x\n", qp->qp_num);
	if (argc == 4)
		send_in_vain(atoi(argv[2]), argv[3]);
	pause();
}
