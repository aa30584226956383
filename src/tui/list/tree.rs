//! The default order of a list: what needs attention first, and then each item under its parent.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Item, Row};
use crate::model::trouble::TroubleKind;
use crate::tui::data::Data;

/// Forks of forks are indented no further than this.
const DEEPEST_BRANCH: usize = 4;
/// More children than this start folded.
const MOST_UNFOLDED: usize = 5;

pub struct Tree<'a, T: Item> {
    pub data: &'a Data,
    pub lifts_troubled: bool,
    /// Absent if nothing may fold. Otherwise it has the parents that the user has folded or unfolded.
    pub folds: Option<&'a HashMap<T::Id, bool>>,
    pub is_reversed: bool,
    /// These never fold away, or a key that was meant for them would act on the selected row.
    pub marks: &'a BTreeSet<T::Id>,
}

enum Node<'a, T: Item> {
    Item(&'a T),
    /// Stands for the children of this parent that have no children of their own.
    Fold(&'a T::Id),
}

impl<'a, T: Item> Tree<'a, T> {
    pub fn rows(&self, items: Vec<&'a T>) -> Vec<Row<T::Id>> {
        let mut troubled = Vec::new();
        let mut children: HashMap<Option<&T::Id>, Vec<&T>> = HashMap::new();
        for item in items {
            match item.urgency(self.data) {
                Some(urgency) if self.lifts_troubled => troubled.push((urgency, item)),
                _ => children.entry(item.parent()).or_default().push(item),
            }
        }
        troubled.sort_by(by_urgency);
        let mut rows = Vec::from_iter(troubled.into_iter().map(|(_, item)| Row::of(item)));

        let (roots, mut branches) = self.fold(children);
        let mut stack = Vec::from_iter(roots.into_iter().rev().map(|node| (node, String::new())));
        while let Some((node, branch)) = stack.pop() {
            let item = match node {
                Node::Item(item) => item,
                Node::Fold(parent) => {
                    rows.push(Row { id: parent.clone(), branch, is_fold: true });
                    continue;
                }
            };
            if let Some(forks) = branches.remove(item.id()) {
                let stem = branch.replace('├', "│").replace('└', " ");
                let stem: String = stem.chars().take(2 * (DEEPEST_BRANCH - 1)).collect();
                for (from_end, fork) in forks.into_iter().rev().enumerate() {
                    stack.push((fork, format!("{stem}{} ", if from_end == 0 { '└' } else { '├' })));
                }
            }
            rows.push(Row { branch, ..Row::of(item) });
        }
        rows
    }

    /// Returns the roots, and the nodes under each parent that is in the tree. What is folded away is never
    /// sorted, which is what makes a hundred thousand forks cheap.
    #[expect(clippy::type_complexity, reason = "the two parts of one tree")]
    fn fold(
        &self,
        children: HashMap<Option<&'a T::Id>, Vec<&'a T>>,
    ) -> (Vec<Node<'a, T>>, HashMap<&'a T::Id, Vec<Node<'a, T>>>) {
        let parents: HashSet<&T::Id> = children.keys().flatten().copied().collect();
        let listed = children.values().flatten().map(|item| item.id());
        let listed_parents: HashSet<&T::Id> = listed.filter(|id| parents.contains(id)).collect();

        let mut root_items = Vec::new();
        let mut root_folds = Vec::new();
        let mut branches = HashMap::new();
        for (parent, mut items) in children {
            let folded = parent.filter(|parent| self.is_folded(parent, items.len()));
            if folded.is_some() {
                items.retain(|item| parents.contains(item.id()) || self.marks.contains(item.id()));
            }
            match parent.filter(|parent| listed_parents.contains(parent)) {
                Some(parent) => drop(branches.insert(parent, self.nodes(items, folded))),
                None => {
                    root_items.extend(items);
                    root_folds.extend(folded);
                }
            }
        }
        root_folds.sort();
        (self.nodes(root_items, root_folds), branches)
    }

    fn is_folded(&self, parent: &T::Id, children: usize) -> bool {
        self.folds.is_some_and(|folds| folds.get(parent).copied().unwrap_or(children > MOST_UNFOLDED))
    }

    fn nodes(&self, mut items: Vec<&'a T>, folds: impl IntoIterator<Item = &'a T::Id>) -> Vec<Node<'a, T>> {
        items.sort_unstable_by(|a, b| in_order(*a, *b));
        if self.is_reversed {
            items.reverse();
        }
        items.into_iter().map(Node::Item).chain(folds.into_iter().map(Node::Fold)).collect()
    }
}

pub fn in_order<T: Item>(a: &T, b: &T) -> std::cmp::Ordering {
    a.compare(b).then_with(|| a.id().cmp(b.id()))
}

pub fn by_urgency<T: Item>(
    (a_urgency, a): &(TroubleKind, &T),
    (b_urgency, b): &(TroubleKind, &T),
) -> std::cmp::Ordering {
    a_urgency.cmp(b_urgency).then_with(|| in_order(*a, *b))
}
