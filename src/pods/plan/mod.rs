//! From a home pod to its foreign pod, and its status back.

pub mod answer;
pub mod backoff;
mod downward;
pub mod edits;
pub mod events;
pub mod hand_back;
pub mod hold;
pub mod lifecycle;
#[cfg(test)]
mod lifecycle_model;
#[cfg(test)]
mod lifecycle_tests;
pub mod news;
pub mod outage;
pub mod platform;
pub mod pools;
pub mod queue;
pub mod resize;
pub mod scheduling;
pub mod spec;
pub mod status;
pub mod warnings;

#[cfg(test)]
mod tests {
    use crate::fixtures::typed;
    use crate::model::pod::runs_once;

    #[test]
    fn a_pod_runs_once_if_any_of_its_steps_must_not_be_repeated() {
        for (spec, expected) in [
            ("{restartPolicy: Always}", false),
            ("{restartPolicy: OnFailure}", true),
            ("{restartPolicy: Always, containers: [{name: c, restartPolicy: Never}]}", true),
            ("{restartPolicy: Always, initContainers: [{name: i, restartPolicy: Never}]}", true),
            ("{restartPolicy: Always, initContainers: [{name: i, restartPolicy: OnFailure}]}", false),
            ("{restartPolicy: Always, initContainers: [{name: i, restartPolicy: Always}]}", false),
        ] {
            assert_eq!(runs_once(&typed(spec)), expected, "{spec}");
        }
    }
}
