//! Checks the factories against each other, and orders them so that each follows what it needs.

use std::collections::BTreeMap;

use crate::model::{Factory, Kind, Problem};

const RESERVED: [&str; 3] = ["bus", "hooks", "trigger"];
/// Scoped values become methods of `Ctx`.
const CTX_METHODS: [&str; 3] = ["clone", "open_request", "open_session"];

/// Indices into `factories`, each after those that it depends on.
pub(crate) fn order(factories: &[Factory]) -> Result<Vec<usize>, Vec<Problem>> {
    let mut problems = clashes(factories);
    let needs: Vec<_> = factories
        .iter()
        .map(|factory| needs(factory, factories, &mut problems))
        .collect();
    let mut walk = Walk {
        factories,
        needs: &needs,
        trail: Vec::new(),
        order: Vec::new(),
        problems,
    };
    (0..factories.len()).for_each(|index| walk.visit(index));
    if walk.problems.is_empty() {
        Ok(walk.order)
    } else {
        Err(walk.problems)
    }
}

fn clashes(factories: &[Factory]) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut by_name = BTreeMap::<_, Vec<&Factory>>::new();
    for factory in factories {
        let name = factory.name.as_str();
        let is_reserved =
            RESERVED.contains(&name) || (factory.kind.is_scoped() && CTX_METHODS.contains(&name));
        if factory.kind != Kind::Bus && is_reserved {
            problems.push(Problem::new(
                format!("the name `{name}` is reserved: rename the file"),
                [factory.site.clone()],
            ));
        }
        by_name
            .entry((factory.kind == Kind::Bus, name))
            .or_default()
            .push(factory);
    }
    for ((is_bus, name), group) in by_name.into_iter().filter(|(_, group)| group.len() > 1) {
        // Alternatives under different `#[cfg]`s are fine. If two are on at once, rustc says so.
        let cfgs: Vec<_> = group
            .iter()
            .map(|factory| factory.cfg.to_string())
            .collect();
        if cfgs
            .iter()
            .enumerate()
            .any(|(index, cfg)| cfg.is_empty() || cfgs[..index].contains(cfg))
        {
            let field = if is_bus {
                format!("ctx.bus.{name}")
            } else {
                format!("ctx.{name}")
            };
            let message = format!(
                "{} factories would all be `{field}`: give each a file with a name of its own",
                group.len()
            );
            problems.push(Problem::new(
                message,
                group.iter().map(|factory| factory.site.clone()),
            ));
        }
    }
    problems
}

fn needs(factory: &Factory, factories: &[Factory], problems: &mut Vec<Problem>) -> Vec<usize> {
    let (name, noun) = (&factory.name, factory.kind.noun());
    let mut needs = Vec::new();
    for parameter in &factory.parameters {
        let provides = |other: &Factory| match other.kind {
            Kind::Bus => parameter == "bus",
            _ => other.name == *parameter,
        };
        let providers: Vec<_> = (0..factories.len())
            .filter(|&index| provides(&factories[index]))
            .collect();
        let mut report = |message: String, other: Option<&Factory>| {
            problems.push(Problem::new(
                message,
                [factory].into_iter().chain(other).map(|it| it.site.clone()),
            ));
        };
        if parameter == "trigger" && !factory.kind.is_scoped() {
            let fix = "remove the parameter, or use `#[di(lifetime = \"request\")]`";
            report(
                format!(
                    "the {noun} `{name}` asks for `trigger`, but nothing triggers a {noun}: {fix}"
                ),
                None,
            );
        } else if providers.is_empty() && !RESERVED.contains(&parameter.as_str()) {
            report(
                format!(
                    "`{name}` needs `{parameter}`, which nothing provides: {}",
                    hint(parameter, factories)
                ),
                None,
            );
        }
        for other in providers.iter().map(|&index| &factories[index]) {
            if other.kind.is_scoped() && other.kind > factory.kind {
                let message = format!(
                    "the {noun} `{name}` needs the {} `{parameter}`, and would outlive it: give them the same \
                     lifetime, or pass `{parameter}` to the methods that use it",
                    other.kind.noun()
                );
                report(message, Some(other));
            }
        }
        needs.extend(providers);
    }
    needs
}

fn hint(unknown: &str, factories: &[Factory]) -> String {
    if factories
        .iter()
        .any(|factory| factory.kind == Kind::Bus && factory.name == unknown)
    {
        return format!("take `bus: &Buses`, and use `bus.{unknown}`");
    }
    let values = factories
        .iter()
        .filter(|factory| factory.kind != Kind::Bus)
        .map(|factory| factory.name.as_str());
    match values
        .chain(RESERVED)
        .map(|name| (strsim::damerau_levenshtein(unknown, name), name))
        .min()
    {
        Some((distance, name)) if distance <= 1 + unknown.len() / 4 => {
            format!("did you mean `{name}`?")
        }
        _ => format!(
            "parameters are injected by name, so rename it or create src/services/{unknown}.rs"
        ),
    }
}

struct Walk<'a> {
    factories: &'a [Factory],
    needs: &'a [Vec<usize>],
    trail: Vec<usize>,
    order: Vec<usize>,
    problems: Vec<Problem>,
}

impl Walk<'_> {
    fn visit(&mut self, index: usize) {
        if let Some(start) = self.trail.iter().position(|&on_trail| on_trail == index) {
            let cycle: Vec<_> = self.trail[start..]
                .iter()
                .map(|&index| &self.factories[index])
                .collect();
            let label = |it: &&Factory| {
                if it.kind == Kind::Bus {
                    format!("bus.{}", it.name)
                } else {
                    it.name.clone()
                }
            };
            let names: Vec<_> = cycle.iter().chain(&cycle[..1]).map(label).collect();
            let message = format!(
                "a dependency cycle: {}; move what they share into a service of its own",
                names.join(" -> ")
            );
            self.problems.push(Problem::new(
                message,
                cycle.iter().map(|factory| factory.site.clone()),
            ));
        } else if !self.order.contains(&index) {
            self.trail.push(index);
            self.needs[index]
                .iter()
                .for_each(|&needed| self.visit(needed));
            self.trail.pop();
            self.order.push(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Site;

    fn singleton(index: usize, needs: &[usize]) -> Factory {
        Factory {
            kind: Kind::Singleton,
            name: format!("v{index}"),
            path: String::new(),
            parameters: needs.iter().map(|needed| format!("v{needed}")).collect(),
            eager: false,
            cfg: proc_macro2::TokenStream::new(),
            site: Site {
                file: format!("v{index}.rs"),
                line: 1,
            },
        }
    }

    #[test]
    fn orders_any_acyclic_graph_and_refuses_any_cycle() {
        let mut rng = fastrand::Rng::with_seed(9);
        for _ in 0..300 {
            let mut needs: Vec<Vec<usize>> = (0..8)
                .map(|index| (0..index).filter(|_| rng.bool()).collect())
                .collect();
            let build = |needs: &[Vec<usize>], rng: &mut fastrand::Rng| {
                let mut factories: Vec<_> = needs
                    .iter()
                    .enumerate()
                    .map(|(index, it)| singleton(index, it))
                    .collect();
                rng.shuffle(&mut factories);
                factories
            };
            let factories = build(&needs, &mut rng);
            let mut made = Vec::new();
            for factory in order(&factories)
                .unwrap()
                .into_iter()
                .map(|index| &factories[index])
            {
                assert!(factory.parameters.iter().all(|name| made.contains(&name)));
                made.push(&factory.name);
            }
            assert_eq!(made.len(), 8);

            let back = rng.choice(needs[7].clone()).unwrap_or(7);
            needs[back].push(7);
            assert!(
                order(&build(&needs, &mut rng)).unwrap_err()[0]
                    .message
                    .contains("cycle")
            );
        }
    }
}
