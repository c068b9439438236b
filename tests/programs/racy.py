"""Threads race to send datagrams to their own QP through pyverbs. It prints their order."""

import random
import threading
import time

from pyverbs import addr, cq, device, enums, mr, pd, qp, wr

context = device.Context(name="rxe0")
domain, done = pd.PD(context), cq.CQ(context, 100)
inbox = mr.MR(domain, 24 * 64, enums.IBV_ACCESS_LOCAL_WRITE)
sizes = qp.QPCap(max_send_wr=32, max_recv_wr=32)
own = qp.QP(domain, qp.QPInitAttr(enums.IBV_QPT_UD, scq=done, rcq=done, cap=sizes), qp.QPAttr())
route = addr.GlobalRoute(dgid=context.query_gid(1, 0))
handle = addr.AH(domain, attr=addr.AHAttr(gr=route, is_global=1))
for slot in range(24):
    own.post_recv(wr.RecvWR(num_sge=1, sg=[wr.SGE(inbox.buf + 64 * slot, 64, inbox.lkey)]))


def send(letter):
    source = mr.MR(domain, 1, 0)
    source.write(letter, 1)
    for _ in range(6):
        time.sleep(random.random() / 1000)
        request = wr.SendWR(num_sge=1, sg=[wr.SGE(source.buf, 1, source.lkey)])
        request.set_wr_ud(handle, own.qp_num, own.query(enums.IBV_QP_QKEY)[0].qkey)
        own.post_send(request)
    time.sleep(1)


threads = [threading.Thread(target=send, args=[letter]) for letter in "abcd"]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(b"".join(inbox.read(1, 64 * slot + 40) for slot in range(24)).decode())
print(time.time(), hash("a"), id(own))
