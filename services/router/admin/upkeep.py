"""What runs in the background of the process that polls the workers."""

import asyncio
import logging
import time

from transom.services.router.adapters.keeper import AdapterKeeper
from transom.services.router.admin.administrator import Administrator
from transom.services.router.admin.balancing.balancer import Balancer
from transom.services.router.errors import ApiError
from transom.services.router.fleet.health import POLL_SECONDS
from transom.services.router.options import RouterOptions

log = logging.getLogger(__name__)


async def keep_fleet(keeper: AdapterKeeper, admin: Administrator, options: RouterOptions) -> None:
    """Work until cancelled."""
    try:
        async with asyncio.TaskGroup() as tasks:
            if options.balance_roles:
                tasks.create_task(_balance_roles(Balancer(admin.fleet, options.balance_itl), admin))
            await keeper.run()
    finally:
        admin.cancel_orders()


async def _balance_roles(balancer: Balancer, admin: Administrator) -> None:
    logged_hold = None
    while True:
        await asyncio.sleep(POLL_SECONDS)
        decision = balancer.on_tick(time.monotonic())
        for role, pressure in balancer.pressures.items():
            admin.metrics.role_pressure.labels(role).set(pressure)
        if balancer.why_held != logged_hold:
            logged_hold = balancer.why_held
            log.info("balancing roles: %s", f"held, since {logged_hold}" if logged_hold else "resumed")
        if decision is None:
            continue
        log.info("balancing roles: the %s is to become a %s worker, since %s", decision.worker.name, *decision[1:])
        try:
            await admin.rebalance(decision.worker, decision.role)
        except ApiError as refusal:
            log.warning("balancing roles: %s", refusal)
