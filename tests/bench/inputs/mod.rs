//! Commands and MCP tools on a tiny input, on a large one, and on a tenth of that.

mod scene;
mod scripts;

use serde_json::json;

use self::scene::{Cost, Scene, Size};
use crate::accepts::{SENDERS, Tailpost};
use crate::load::drive;
use crate::report::Goal::AtLeast;
use crate::report::{compare, in_turn, line, median};
use crate::size::{runs, sized};

/// Ten times the work may take ten times as long, and about the same memory.
const MOST_TIME: f64 = 10.0;
const MOST_MEMORY: f64 = 1.25;

fn measure(what: &str, large: usize, size: fn(usize) -> Size, script: &str) {
    let amounts = [1, large / 10, large];
    line(&format!(
        "  {what:<46}{:>9}{:>9}{:>9}   time  memory of the last, and each to the middle one",
        1, amounts[1], large
    ));
    let mut scenes = amounts.map(|amount| Scene::set(size(amount)));
    let steps: Vec<&str> = script.lines().map(str::trim).filter(|step| !step.is_empty()).collect();
    let play = |scene: &mut Scene| steps.iter().map(|step| scene.play(step)).collect::<Vec<Cost>>();
    let rounds: Vec<_> = (0..sized(7, 1)).map(|_| scenes.each_mut().map(play)).collect();
    for (index, step) in steps.iter().enumerate() {
        let of = |figure: fn(&Cost) -> f64| {
            [0, 1, 2].map(|scene| median(rounds.iter().map(|round| figure(&round[scene][index])).collect()))
        };
        let ([tiny, tenth, whole], [_, less, memory]) = (of(|cost| cost.millis), of(|cost| cost.megabytes));
        let verdict = if whole > MOST_TIME * tenth || memory > MOST_MEMORY * less { "  MISSED" } else { "" };
        let step = tailpost_config::text::prefix(step, 43);
        let (time, growth) = (whole / tenth, memory / less);
        line(&format!(
            "    {step:<44}{tiny:>9.1}{tenth:>9.1}{whole:>9.1} ms {time:>4.1}x {memory:>4.0} MB {growth:.2}x{verdict}"
        ));
    }
}

pub fn run() {
    measure("bytes of text", 200_000, |text| Size { text, ..Size::TINY }, scripts::TEXT);
    measure("files of 10 KB", 100, |files| Size { files, ..Size::TINY }, scripts::FILES);
    measure("rules of each kind", 1000, |rules| Size { rules, ..Size::TINY }, scripts::RULES);
    let rate =
        |rules| move || drive(&Tailpost::start(&scene::config(rules), &json!({})), SENDERS, 1).per_second;
    let [many, one] = in_turn(runs(), [&mut rate(1000), &mut rate(1)]);
    compare("/msg with 1,000 rules of each kind, a second", many, ("with 1", one), AtLeast(0.8));
    measure("peers", sized(10_000, 100), |peers| Size { peers, ..Size::TINY }, scripts::PEERS);
}
