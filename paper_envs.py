"""The six MuJoCo tasks of Pan, Cai and Huang (NeurIPS 2020): gym 0.15.3's `-v2` on MuJoCo 1.50, on today's MuJoCo.

Gymnasium's `-v4` tasks have the same robots and nearly the same rules, but the simulator has changed under them. Each
task here is its `-v4` with those changes undone, and takes the same keyword arguments. docs/paper-tasks.md has the
evidence that they are the paper's.

Importing this module registers HalfCheetah, Hopper, Swimmer, Walker2d, Ant and Humanoid as `-v2`:

    python sd3_continuous.py --env-id paper_envs:Hopper-v2
"""

import warnings
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv, ant_v4, half_cheetah_v4, hopper_v4, humanoid_v4, swimmer_v4, walker2d_v4

if mujoco.mj_version() < 3_005_000:  # `halve_margins` would be wrong there
    raise gym.error.DependencyNotInstalled(f"paper_envs needs MuJoCo 3.5 or later, not {mujoco.__version__}.")

RUNGE_KUTTA_WEIGHTS = np.array([1, 2, 2, 1]) / 6


def weigh_capsules_as_cylinders(spec: mujoco.MjSpec) -> None:
    """A capsule had the mass and inertia of a cylinder, longer by half a radius at each end.
    So give its mass to such a cylinder, which touches nothing and isn't drawn."""
    model = spec.compile()  # it works out the size and pose of a capsule that is given by its two ends
    for index, capsule in enumerate(list(spec.geoms)):
        if capsule.type != mujoco.mjtGeom.mjGEOM_CAPSULE:
            continue
        compiled = model.geom(index)
        radius, half_length = compiled.size[:2]
        capsule.parent.add_geom(
            type=mujoco.mjtGeom.mjGEOM_CYLINDER,
            size=[radius, half_length + radius / 2, 0],
            pos=compiled.pos,
            quat=compiled.quat,
            density=capsule.density,
            mass=capsule.mass,
            contype=0,
            conaffinity=0,
            rgba=[0, 0, 0, 0],
        )
        capsule.mass = 0


def halve_margins(spec: mujoco.MjSpec) -> None:
    """A contact's margin was the larger of its two geoms' margins, and is now their sum. A robot's are all equal."""
    for geom in spec.geoms:
        geom.margin /= 2


class OldModel(MujocoEnv):
    """Goes before a `-v4` task among a class's bases, and gives it the masses and margins of MuJoCo 1.50."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        spec = mujoco.MjSpec.from_file(self.fullpath)
        spec.visual.global_.offwidth = self.model.vis.global_.offwidth  # gymnasium made room for its pictures
        spec.visual.global_.offheight = self.model.vis.global_.offheight
        with warnings.catch_warnings(action="ignore"):  # MuJoCo gave them just now, when gymnasium loaded the file
            weigh_capsules_as_cylinders(spec)
            halve_margins(spec)
            self.model = spec.compile()
        self.data = mujoco.MjData(self.model)
        self.mujoco_renderer.model = self.model
        self.mujoco_renderer.data = self.data


class OldStepping(OldModel):
    """Also steps as MuJoCo 1.50 did, which matters to the two robots that turn freely and observe contact forces."""

    def set_state(self, qpos: np.ndarray, qvel: np.ndarray) -> None:
        """Also normalise the torso's quaternion, to which a reset adds noise, and compute the contact forces."""
        qpos = np.array(qpos, dtype=np.float64)
        mujoco.mj_normalizeQuat(self.model, qpos)
        super().set_state(qpos, qvel)
        mujoco.mj_rnePostConstraint(self.model, self.data)
        self.data.qacc_warmstart = self.data.qacc

    def do_simulation(self, ctrl: np.ndarray, n_frames: int) -> None:
        """In place of `mj_step`. Both robots' models ask for the Runge-Kutta method."""
        self.data.ctrl = np.reshape(ctrl, self.model.nu)
        for _ in range(n_frames):
            self.accelerate()
            mujoco.mj_rnePostConstraint(self.model, self.data)  # contact forces, which `-v4` takes after the step
            self.runge_kutta()

    def accelerate(self) -> None:
        """Compute `qacc`, and have the solver start from it next time. MuJoCo now does that only once a substep."""
        mujoco.mj_forward(self.model, self.data)
        self.data.qacc_warmstart = self.data.qacc

    def runge_kutta(self) -> None:
        """One substep of the classic fourth-order method. MuJoCo 4's own treats rotations differently."""
        data = self.data
        timestep = self.model.opt.timestep
        start_qpos = data.qpos.copy()
        start_qvel = data.qvel.copy()

        def move_from_start(velocity: np.ndarray, acceleration: np.ndarray, duration: float) -> None:
            data.qpos = start_qpos
            mujoco.mj_integratePos(self.model, data.qpos, velocity, duration)
            data.qvel = start_qvel + duration * acceleration

        velocities = [start_qvel]
        accelerations = [data.qacc.copy()]
        for fraction in (0.5, 0.5, 1.0):
            move_from_start(velocities[-1], accelerations[-1], fraction * timestep)
            self.accelerate()
            velocities.append(data.qvel.copy())
            accelerations.append(data.qacc.copy())
        move_from_start(RUNGE_KUTTA_WEIGHTS @ velocities, RUNGE_KUTTA_WEIGHTS @ accelerations, timestep)
        data.time += timestep


class HalfCheetah(OldModel, half_cheetah_v4.HalfCheetahEnv):
    pass


class Hopper(OldModel, hopper_v4.HopperEnv):
    pass


class Swimmer(OldModel, swimmer_v4.SwimmerEnv):
    pass


class Walker2d(OldModel, walker2d_v4.Walker2dEnv):
    pass


class Ant(OldStepping, ant_v4.AntEnv):
    """Registered with `use_contact_forces`, which brings back their observation and their cost."""


class Humanoid(OldStepping, humanoid_v4.HumanoidEnv):
    """With the cost of contact forces, which `-v4` lost."""

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.float64, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        contact_cost = min(5e-7 * np.square(self.data.cfrc_ext).sum(), 10)
        info["reward_impact"] = -contact_cost
        return observation, reward - contact_cost, terminated, truncated, info


def register(name: str, **kwargs: Any) -> None:
    gym.registry.pop(f"{name}-v2", None)  # gymnasium's own entry only raises an error
    gym.register(
        f"{name}-v2",
        entry_point=f"paper_envs:{name}",
        reward_threshold=gym.spec(f"{name}-v4").reward_threshold,
        max_episode_steps=1000,
        kwargs=kwargs,
    )


register("HalfCheetah")
register("Hopper")
register("Swimmer")
register("Walker2d")
register("Ant", use_contact_forces=True)
register("Humanoid")
