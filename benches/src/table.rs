//! Runs contenders in turns, and prints their medians.

use futures_util::future::LocalBoxFuture;

type Run<'a> = Box<dyn FnMut() -> LocalBoxFuture<'a, f64> + 'a>;

/// One comparison. The first row is the one that the others are compared with.
pub struct Table<'a> {
    title: String,
    rows: Vec<(String, Run<'a>)>,
}

impl<'a> Table<'a> {
    pub fn new(title: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            rows: Vec::new(),
        }
    }

    pub fn row<F: Future<Output = f64> + 'a>(
        mut self,
        name: &str,
        mut run: impl FnMut() -> F + 'a,
    ) -> Self {
        self.rows
            .push((name.to_owned(), Box::new(move || Box::pin(run()))));
        self
    }

    /// `ROUNDS` sets how many times each row runs, and `ROWS` keeps those with that text in their name.
    pub async fn print(mut self) {
        let rounds = std::env::var("ROUNDS").map_or(3, |rounds| rounds.parse().unwrap());
        self.rows
            .retain(|(name, _)| name.contains(&std::env::var("ROWS").unwrap_or_default()));
        let mut figures = vec![Vec::new(); self.rows.len()];
        for _ in 0..rounds {
            for ((_, run), figures) in self.rows.iter_mut().zip(&mut figures) {
                figures.push(run().await);
            }
        }
        println!(
            "\n{:<62}{:>10}{:>22}{:>12}",
            self.title, "median", "range", "first/this"
        );
        figures
            .iter_mut()
            .for_each(|figures| figures.sort_by(f64::total_cmp));
        for ((name, _), own) in self.rows.iter().zip(&figures) {
            let (median, range) = (
                own[rounds / 2],
                format!("{:.2} to {:.2}", own[0], own[rounds - 1]),
            );
            println!(
                "  {name:<60}{median:>10.2}{range:>22}{:>11.2}x",
                figures[0][rounds / 2] / median
            );
        }
    }
}
