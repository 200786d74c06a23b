"""rdmacm_suite.py DEVICE ADDRESS runs rdma-core's test_rdmacm.py, from the package "tests".

The suite finds a device's address through sysfs, where Soft-RoCE has none, so it is told.
"""
import sys
import unittest

from args_parser import parser
from tests import base, test_rdmacm

device, address = sys.argv[1:]


def add_address(case: base.RDMATestCase, name: str, port: int, gid_index: int) -> None:
    case.args.append([name, port, gid_index, address, None])


base.RDMATestCase._get_ip_mac = add_address
sys.argv[1:] = ["--dev", device, "--gid", "1", "--verbose"]
parser.parse_args()
unittest.main(module=test_rdmacm)
