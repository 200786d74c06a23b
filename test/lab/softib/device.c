/*
 * The adapters. Besides a few plain ones, the module drives QEMU's igb and its VFs, of which it uses
 * only the place on the PCI bus. So sysfs, sriov_numvfs, "ip link set vf" and rebinding are the kernel's own.
 */
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/platform_device.h>
#include <rdma/ib_sa.h>

#include "softib.h"

#define FIRST_GUID 0x0200000000001000ULL

static unsigned int plain = 3;
module_param(plain, uint, 0444);
MODULE_PARM_DESC(plain, "how many adapters without a PCI function to make");

static unsigned int dual;
module_param(dual, uint, 0444);
MODULE_PARM_DESC(dual, "how many more with two ports; all of these together have up to 7 ports");

static bool shared_lid;
module_param(shared_lid, bool, 0444);
MODULE_PARM_DESC(shared_lid, "VFs have their PF's LID and P_Keys, and need a GRH; otherwise each has a port of its own");

unsigned int sib_vf_hop_limit = 2;
module_param_named(vf_hop_limit, sib_vf_hop_limit, uint, 0644);
MODULE_PARM_DESC(vf_hop_limit, "the hop limit of paths to and from VFs that share a LID");

static char *driver_name = KBUILD_MODNAME;
module_param(driver_name, charp, 0444);
MODULE_PARM_DESC(driver_name, "what sysfs calls the PCI driver, for tests of what goes by that name");

static struct platform_device *plain_parents[SIB_PLAIN];
static DEFINE_IDA(pf_numbers);
static struct ib_sa_client sa_client;

struct alias_answer {
	struct completion done;
	int status;
	__be64 guids[1 + SIB_VFS];
};

static void alias_answered(int status, struct ib_sa_guidinfo_rec *record, void *context)
{
	struct alias_answer *a = context;

	a->status = record ? status : -EIO;
	if (record)
		memcpy(a->guids, record->guid_info_list, sizeof(a->guids));
	complete(&a->done);
}

/* Has the subnet administrator set one of a port's further GUIDs, or with zero delete it. */
static bool set_alias(struct sib_dev *pf, int index, __be64 guid)
{
	struct ib_sa_guidinfo_rec record = { .lid = pf->ends->port->info.lid };
	struct alias_answer a = {};
	struct ib_sa_query *query;

	init_completion(&a.done);
	memcpy(record.guid_info_list + index * sizeof(guid), &guid, sizeof(guid));
	if (ib_sa_guid_info_rec_query(&sa_client, &pf->ib, 1, &record,
				      IB_SA_GUIDINFO_REC_LID | IB_SA_GUIDINFO_REC_BLOCK_NUM | IB_SA_COMP_MASK(4 + index),
				      guid ? IB_MGMT_METHOD_SET : IB_SA_METHOD_DELETE, 1000, GFP_KERNEL,
				      alias_answered, &a, &query) < 0)
		return false;
	wait_for_completion(&a.done);
	/* An administrator that refuses to delete a GUID does not have it. */
	return guid ? !a.status && a.guids[index] == guid : a.status != -ETIMEDOUT;
}

/* Keeps the administrator's list of a shared port's GUIDs equal to that of the bound VFs. */
static void keep_aliases(struct work_struct *work)
{
	struct sib_dev *pf = container_of(work, struct sib_dev, alias_work.work);

	for (int i = 0; i < SIB_VFS && READ_ONCE(pf->ends->active); i++) {
		struct sib_vf *vf = &pf->vfs[i];
		bool stale, done;
		__be64 guid;

		scoped_guard(spinlock_irqsave, &sib_lock) {
			guid = vf->end ? vf->end->guid : 0;
			stale = vf->alias_stale && guid;
			vf->alias_stale = false;
		}
		if (guid == vf->alias && !stale)
			continue;
		done = set_alias(pf, 1 + i, guid);
		sib_locked();
		vf->alias_stale |= !done;
		if (done && guid == vf->alias)
			sib_event(vf->end, IB_EVENT_CLIENT_REREGISTER);
		if (done)
			vf->alias = guid;
		sib_relink(pf->ends->port);
	}
	queue_delayed_work(system_long_wq, &pf->alias_work, HZ / 5);
}

static struct sib_vf *find_vf(struct ib_device *ib, int n)
{
	return n >= 0 && n < min(dev_num_vf(ib->dev.parent), SIB_VFS) ? &to_dev(ib)->vfs[n] : NULL;
}

static int get_vf_config(struct ib_device *ib, int n, u32 port, struct ifla_vf_info *info)
{
	struct sib_vf *vf = find_vf(ib, n);

	if (!vf)
		return -EINVAL;
	*info = (struct ifla_vf_info){ .linkstate = vf->link_state };
	return 0;
}

static int set_vf_link_state(struct ib_device *ib, int n, u32 port, int state)
{
	struct sib_vf *vf = find_vf(ib, n);

	if (!vf)
		return -EINVAL;
	sib_locked();
	vf->link_state = state;
	if (vf->end)
		sib_relink(vf->end->port);
	return 0;
}

static int get_vf_guid(struct ib_device *ib, int n, u32 port, struct ifla_vf_guid *node, struct ifla_vf_guid *own)
{
	struct sib_vf *vf = find_vf(ib, n);

	if (!vf)
		return -EINVAL;
	node->guid = vf->node_guid;
	own->guid = vf->port_guid;
	return 0;
}

static int set_vf_guid(struct ib_device *ib, int n, u32 port, u64 guid, int type)
{
	struct sib_vf *vf = find_vf(ib, n);

	if (!vf)
		return -EINVAL;
	*(type == IFLA_VF_IB_NODE_GUID ? &vf->node_guid : &vf->port_guid) = guid;
	return 0;
}

static const struct ib_device_ops pf_ops = {
	.get_vf_config = get_vf_config,
	.set_vf_link_state = set_vf_link_state,
	.get_vf_guid = get_vf_guid,
	.set_vf_guid = set_vf_guid,
};

/* Its ports are on count cables in a row. */
static int add_adapter(struct device *parent, struct sib_port *port, int count, int vport, struct sib_vf *vf)
{
	struct sib_dev *dev = ib_alloc_device(sib_dev, ib);
	u64 guid = FIRST_GUID + (port - sib_ports);
	int err;

	if (!dev)
		return -ENOMEM;
	for (int i = 0; i < count; i++)
		dev->ends[i] = (struct sib_end){
			.dev = dev, .num = 1 + i, .port = port + i, .vport = vport,
			.guid = cpu_to_be64(vf ? vf->port_guid : guid + i),
		};
	dev->as_vf = vf;
	dev->ib.node_guid = cpu_to_be64(vf ? vf->node_guid : guid);
	dev->ib.node_type = RDMA_NODE_IB_CA;
	dev->ib.phys_port_cnt = count;
	dev->ib.num_comp_vectors = 1;
	dev->ib.dev.parent = parent;
	dev->ib.uverbs_cmd_mask |= BIT_ULL(IB_USER_VERBS_CMD_POST_SEND) | BIT_ULL(IB_USER_VERBS_CMD_REQ_NOTIFY_CQ);
	snprintf(dev->ib.node_desc, sizeof(dev->ib.node_desc), "softib %s", dev_name(parent));
	INIT_DELAYED_WORK(&dev->alias_work, keep_aliases);
	ib_set_device_ops(&dev->ib, &sib_verbs);
	ib_set_device_ops(&dev->ib, &sib_queues);
	if (dev_is_pci(parent) && !vf)
		ib_set_device_ops(&dev->ib, &pf_ops);
	for (int i = 0; i < count && !vport; i++) {
		sib_locked();
		sib_reset_port(&port[i]);
		port[i].guids[0] = dev->ends[i].guid;
	}
	err = ib_register_device(&dev->ib, "softib%d", NULL);
	if (err) {
		ib_dealloc_device(&dev->ib);
		return err;
	}
	dev_set_drvdata(parent, dev);
	sib_locked();
	dev->registered = true;
	if (vf)
		vf->end = dev->ends;
	for (int i = 0; i < count; i++) {
		port[i].ends[vport] = &dev->ends[i];
		sib_relink(&port[i]);
	}
	return 0;
}

static void remove_adapter(struct device *parent)
{
	struct sib_dev *dev = dev_get_drvdata(parent);

	if (!dev)
		return;
	cancel_delayed_work_sync(&dev->alias_work);
	scoped_guard(spinlock_irqsave, &sib_lock)
		dev->registered = false;
	/* The link stays up meanwhile, or leaving each multicast group would have to time out. */
	ib_unregister_device(&dev->ib);
	scoped_guard(spinlock_irqsave, &sib_lock) {
		if (dev->as_vf)
			dev->as_vf->end = NULL;
		for (struct sib_end *end = dev->ends; end < dev->ends + dev->ib.phys_port_cnt; end++) {
			end->port->ends[end->vport] = NULL;
			sib_relink(end->port);
		}
	}
	ib_dealloc_device(&dev->ib);
}

static int probe_vf(struct pci_dev *pci)
{
	struct sib_dev *pf = pci_get_drvdata(pci_physfn(pci));
	int n = pci_iov_vf_id(pci);

	if (pci_physfn(pci)->driver != pci->driver || !pf || n < 0 || n >= SIB_VFS)
		return -ENODEV;
	if (shared_lid)
		return add_adapter(&pci->dev, pf->ends->port, 1, 1 + n, &pf->vfs[n]);
	return add_adapter(&pci->dev, pf->ends->port + 1 + n, 1, 0, &pf->vfs[n]);
}

static int probe(struct pci_dev *pci, const struct pci_device_id *id)
{
	int err, n;

	if (pci->is_virtfn)
		return probe_vf(pci);
	n = ida_alloc_max(&pf_numbers, SIB_PFS - 1, GFP_KERNEL);
	if (n < 0)
		return n;
	err = pcim_enable_device(pci) ?: add_adapter(&pci->dev, &sib_ports[1 + SIB_PLAIN + n * (1 + SIB_VFS)], 1, 0, NULL);
	if (err)
		ida_free(&pf_numbers, n);
	else if (shared_lid)
		queue_delayed_work(system_long_wq, &((struct sib_dev *)pci_get_drvdata(pci))->alias_work, 0);
	return err;
}

static void remove(struct pci_dev *pci)
{
	struct sib_dev *dev = pci_get_drvdata(pci);
	int n = (dev->ends->port - sib_ports - 1 - SIB_PLAIN) / (1 + SIB_VFS);

	if (!pci->is_virtfn)
		pci_disable_sriov(pci);
	remove_adapter(&pci->dev);
	if (!pci->is_virtfn)
		ida_free(&pf_numbers, n);
}

static const struct pci_device_id igb_ids[] = {
	{ PCI_VDEVICE(INTEL, 0x10c9) },
	{ PCI_VDEVICE(INTEL, 0x10ca) },
	{}
};

static struct pci_driver driver = {
	.id_table = igb_ids,
	.probe = probe,
	.remove = remove,
	.sriov_configure = pci_sriov_configure_simple,
};

static void remove_plain(void)
{
	for (int i = SIB_PLAIN - 1; i >= 0; i--) {
		if (IS_ERR_OR_NULL(plain_parents[i]))
			continue;
		remove_adapter(&plain_parents[i]->dev);
		platform_device_unregister(plain_parents[i]);
	}
	ib_sa_unregister_client(&sa_client);
}

static int __init start(void)
{
	int err = plain + 2ULL * dual > SIB_PLAIN ? -EINVAL : 0;
	struct sib_port *next = &sib_ports[1];

	driver.name = driver_name;
	sib_subnet_init();
	ib_sa_register_client(&sa_client);
	/* IPoIB needs its adapter to have a parent. */
	for (int i = 0; !err && i < plain + dual; i++) {
		int count = i < plain ? 1 : 2;

		plain_parents[i] = platform_device_register_simple(KBUILD_MODNAME, i, NULL, 0);
		err = PTR_ERR_OR_ZERO(plain_parents[i]) ?: add_adapter(&plain_parents[i]->dev, next, count, 0, NULL);
		next += count;
	}
	err = err ?: pci_register_driver(&driver);
	if (err)
		remove_plain();
	return err;
}

static void __exit stop(void)
{
	pci_unregister_driver(&driver);
	remove_plain();
}

module_init(start);
module_exit(stop);
MODULE_DESCRIPTION("InfiniBand adapters and a switch in memory, for tests only");
MODULE_LICENSE("Dual MIT/GPL");
