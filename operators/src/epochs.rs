//! The timely wiring that every stage shares.
//!
//! An operator keeps what arrives for an epoch, with a capability for each output, until both of its inputs have
//! passed that epoch. Then it runs its logic once, and drops them.

use std::collections::BTreeMap;

use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::generic::OutputBuilder;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::{Capability, InputCapability};

/// Dataflow time. Positions and event times are data.
pub type Epoch = u64;

struct Pending<A, B> {
    capabilities: [Capability<Epoch>; 2],
    first: Vec<A>,
    second: Vec<B>,
}

/// Runs `logic` on all that an epoch brought to this worker, in order of epochs.
pub fn per_epoch<'scope, A: 'static, B: 'static, C: Clone + 'static, D: Clone + 'static>(
    name: &str,
    first: StreamVec<'scope, Epoch, A>,
    second: StreamVec<'scope, Epoch, B>,
    mut logic: impl FnMut(Epoch, Vec<A>, Vec<B>) -> (Vec<C>, Vec<D>) + 'static,
) -> (StreamVec<'scope, Epoch, C>, StreamVec<'scope, Epoch, D>) {
    let mut builder = OperatorBuilder::new(name.to_string(), first.scope());
    let (mut first, mut second) = (builder.new_input(first, Pipeline), builder.new_input(second, Pipeline));
    let ((third, third_stream), (fourth, fourth_stream)) = (builder.new_output(), builder.new_output());
    let (mut third, mut fourth) = (OutputBuilder::from(third), OutputBuilder::from(fourth));
    let mut pending = BTreeMap::new();
    builder.build(move |_| {
        move |frontiers| {
            first.for_each(|capability, data| append(&mut pending_at(&mut pending, &capability).first, data));
            second.for_each(|capability, data| append(&mut pending_at(&mut pending, &capability).second, data));
            let is_complete = |epoch: &Epoch| frontiers.iter().all(|frontier| !frontier.less_equal(epoch));
            while let Some(entry) = pending.first_entry().filter(|entry| is_complete(entry.key())) {
                let (epoch, Pending { capabilities, first, second }) = entry.remove_entry();
                let (mut to_third, mut to_fourth) = logic(epoch, first, second);
                third.activate().session(&capabilities[0]).give_container(&mut to_third);
                fourth.activate().session(&capabilities[1]).give_container(&mut to_fourth);
            }
        }
    });
    (third_stream, fourth_stream)
}

fn pending_at<'a, A, B>(
    pending: &'a mut BTreeMap<Epoch, Pending<A, B>>,
    at: &InputCapability<Epoch>,
) -> &'a mut Pending<A, B> {
    let epoch = *at.least().expect("every message is sent in an epoch");
    let capabilities = || [0, 1].map(|output| at.delayed(&epoch, output));
    pending.entry(epoch).or_insert_with(|| Pending {
        capabilities: capabilities(),
        first: Vec::new(),
        second: Vec::new(),
    })
}

/// Moves `from` to the end of `to`, with no copy if it is the first.
pub(crate) fn append<T>(to: &mut Vec<T>, from: &mut Vec<T>) {
    if to.is_empty() { std::mem::swap(to, from) } else { to.append(from) }
}
