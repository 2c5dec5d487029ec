//! Timing contenders in turns, and printing the figures.

use std::time::{Duration, Instant};

/// Lets the kernel finish tearing one sandbox down before the next is timed.
const PAUSE: Duration = Duration::from_millis(20);

/// A name, how many rounds pass between its turns, and the work.
pub type Contender<'a> = (&'a str, usize, &'a mut dyn FnMut());

/// `CORDON_BENCH_DIVISOR` cuts the rounds and the large repository down, for a slow machine.
pub fn scaled(count: usize) -> usize {
    let divisor = std::env::var("CORDON_BENCH_DIVISOR").map_or(1, |text| text.parse().unwrap());
    count.div_ceil(divisor)
}

/// Prints each one's times, with its ratios to the first and the second. Returns the medians.
pub fn race(rounds: usize, contenders: &mut [Contender<'_>]) -> Vec<(String, f64)> {
    let mut times = vec![Vec::new(); contenders.len()];
    contenders.iter_mut().for_each(|(_, _, work)| work());
    for round in 0..scaled(rounds) {
        for ((_, _, work), times) in contenders
            .iter_mut()
            .zip(&mut times)
            .filter(|((_, every, _), _)| round % every == 0)
        {
            std::thread::sleep(PAUSE);
            times.push(milliseconds(work));
        }
    }
    let medians: Vec<_> = contenders
        .iter()
        .zip(&mut times)
        .map(|((name, ..), times)| ((*name).to_owned(), quantile(times, 0.5)))
        .collect();
    println!(
        "{:28} {:>5} {:>9} {:>9} {:>9} {:>7} {:>7}",
        "ms", "n", "median", "p99", "p99.9", "/ 1st", "/ 2nd"
    );
    for ((name, median), times) in medians.iter().zip(&mut times) {
        let count = times.len();
        let p99 = quantile(times, 0.99);
        let p999 = quantile(times, 0.999);
        println!(
            "{name:28} {count:5} {median:9.2} {p99:9.2} {p999:9.2} {:7.2} {:7.2}",
            median / medians[0].1,
            median / medians[1].1
        );
    }
    medians
}

pub fn milliseconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}

pub fn quantile(times: &mut [f64], share: f64) -> f64 {
    times.sort_by(f64::total_cmp);
    times[((times.len() - 1) as f64 * share).round() as usize]
}

/// Bars in SVG. One that would be far longer than the rest runs off the edge.
pub fn chart(medians: &[(String, f64)]) -> String {
    let mut medians = medians.to_vec();
    medians.sort_by(|a, b| a.1.total_cmp(&b.1));
    let scale = 400.0 / medians[medians.len() - 2].1;
    let bar = |(row, (name, median)): (usize, &(String, f64))| {
        let y = 10 + row * 26;
        let colour = if name.starts_with("cordon") {
            "#2a6fb0"
        } else {
            "#999"
        };
        format!(
            "<text x='190' y='{0}' text-anchor='end'>{name}</text><text x='255' y='{0}' text-anchor='end'>{median:.1} ms</text>\
             <rect x='265' y='{y}' width='{1:.0}' height='18' fill='{colour}'/>\n",
            y + 14,
            (median * scale).min(455.0)
        )
    };
    let height = 14 + medians.len() * 26;
    let bars = medians.iter().enumerate().map(bar).collect::<String>();
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{bars}</svg>\n"
    )
}
